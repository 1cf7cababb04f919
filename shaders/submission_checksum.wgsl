// The last dispatch of every submission. src/backend/wgpu/checksum.rs documents the method.
//
// checksum    [sum, increment] scalar

@compute @workgroup_size(THREADS)
fn main() {
    checksum[0] += checksum[1];
}
