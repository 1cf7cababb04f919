// Updates the weights along `args.gain * gradient`, where `gradient` has the compute dtype.

fn update_element(index: u32) {
    update_weights(index, args.gain * vec4f(gradient[index]));
}
