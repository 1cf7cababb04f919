// Samples the token of `args.time_step` for each sequence, one workgroup per sequence.
//
// logits    [batch_size][PADDED_VOCAB_SIZE] scalar

fn get_logit(sequence: u32, token: u32) -> f32 {
    return f32(logits[sequence * PADDED_VOCAB_SIZE + token]);
}

fn run_workgroup(sequence: u32, thread: u32) {
    if sequence < args.batch_size {
        sample_token(load_uniform_params(thread), sequence, args.time_step, thread);
    }
}
