// Maps a workgroup to its part of a matmul. A dispatch covers `tiles_per_chunk` tiles (grid x), and
// the same tiles take `k_chunk_count` consecutive dispatches. Within a dispatch, `split_count`
// workgroups (grid z) each cover `k_per_split` of a tile's k range.

fn get_tile_index(workgroup: vec3u) -> u32 {
    return args.chunk / args.k_chunk_count * args.tiles_per_chunk + workgroup.x;
}

fn get_k_start(split: u32) -> u32 {
    return (args.chunk % args.k_chunk_count * args.split_count + split) * args.k_per_split;
}
