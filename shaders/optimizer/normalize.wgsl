// Writes `gradient`, scaled to unit norm, to `result` in the compute dtype.

// Avoids a division by zero.
const NORM_EPSILON = 1e-12;

fn update_element(index: u32) {
    result[index] = result_t(gradient[index] / (get_norm() + NORM_EPSILON));
}
