//! Computes on the host, in log space, the distribution that the sampling kernels draw from.

use crate::ops::RuntimeParams;

/// Returns `ln(sum(exp(value)))` without overflow.
pub fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let max = values.clone().fold(f64::NEG_INFINITY, f64::max);
    if max == f64::NEG_INFINITY {
        return max;
    }
    max + values.map(|value| (value - max).exp()).sum::<f64>().ln()
}

/// Returns the model's own log-probability of each token.
pub fn compute_log_softmax(logits: &[f32]) -> Vec<f64> {
    process_logits(logits, &RuntimeParams::UNFILTERED)
}

/// Returns each token's log-probability after a positive temperature, top-k, top-p and min-p.
pub fn process_logits(logits: &[f32], params: &RuntimeParams) -> Vec<f64> {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let scale = |logit: &f32| f64::from(logit - max) / f64::from(params.temperature);
    let mut log_probs: Vec<f64> = logits.iter().map(scale).collect();
    let threshold = find_filter_threshold(&log_probs, params);
    for log_prob in &mut log_probs {
        if *log_prob < threshold {
            *log_prob = f64::NEG_INFINITY;
        }
    }
    let log_total = log_sum_exp(log_probs.iter().copied());
    for log_prob in &mut log_probs {
        *log_prob -= log_total;
    }
    log_probs
}

/// Returns the lowest of `scaled_logits`, whose maximum is zero, that passes the filters.
fn find_filter_threshold(scaled_logits: &[f64], params: &RuntimeParams) -> f64 {
    let min_p_threshold = f64::from(params.min_p).ln();
    if params.top_k == 0 && params.top_p == 1.0 {
        return min_p_threshold;
    }
    let mut sorted = scaled_logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    if params.top_k > 0 {
        sorted.truncate(params.top_k as usize);
    }
    let total_mass: f64 = sorted.iter().map(|logit| logit.exp()).sum();
    let mut remaining_mass = f64::from(params.top_p) * total_mass;
    let nucleus_end = sorted.iter().find(|logit| {
        remaining_mass -= logit.exp();
        remaining_mass <= 0.0 && params.top_p < 1.0
    });
    min_p_threshold.max(*nucleus_end.unwrap_or(&sorted[sorted.len() - 1]))
}
