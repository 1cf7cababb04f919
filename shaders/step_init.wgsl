// Copies the initial state to time step 0, one vec4 per thread.

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let index = get_global_index(invocation);
    if index < args.vec4_count {
        store_state(0u, index, state[index], state[get_step_vec4s() + index]);
    }
}
