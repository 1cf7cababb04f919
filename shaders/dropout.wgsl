// Inverted dropout in place, one vec4 per thread.
//
// args.threshold     a value is zeroed if its random u32 is below this
// args.keep_scale    the factor on the other values
// args.salt          distinguishes the masks that share a seed
//
// values    [time step][batch_size][cols]
// params

@compute @workgroup_size(THREADS)
fn main(invocation: Invocation) {
    let index = get_global_index(invocation);
    if index >= args.vec4_count {
        return;
    }
    let row_vec4s = args.cols / 4u;
    let position = index / row_vec4s;
    let time_step = position / args.batch_size;
    let batch_index = params.first_row + position % args.batch_size;
    let unit = index % row_vec4s * 4u;

    let mask_key = hash_index(params.seed, args.salt);
    let time_step_key = hash_index(mask_key, time_step);
    let row_key = hash_index(time_step_key, batch_index);
    let random_bits = vec4u(
        hash_index(row_key, unit),
        hash_index(row_key, unit + 1u),
        hash_index(row_key, unit + 2u),
        hash_index(row_key, unit + 3u),
    );
    let is_dropped = random_bits < vec4u(args.threshold);
    values[index] = values_t(select(args.keep_scale * vec4f(values[index]), vec4f(), is_dropped));
}
