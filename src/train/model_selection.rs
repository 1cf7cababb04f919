//! Chooses on validation text how a cycle's final model is corrected for overfitting: by averaging
//! its late weights, and by scaling its logits.

use super::trainer::Trainer;
use crate::data::{Corpus, Segment};
use crate::error::Result;
use crate::model::Weights;

/// The logit scale is interpolated between these evenly spaced values.
const TRIAL_SCALES: [f32; 3] = [0.8, 0.9, 1.0];

/// Leaves the better of `last_weights`, which are current, and `trainer.average` on the device,
/// and returns their best logit scale on `segments`.
pub fn select_weights_and_scale(
    trainer: &mut Trainer,
    last_weights: &Weights,
    corpus: &Corpus,
    segments: &[Segment],
) -> Result<f32> {
    let (last_scale, last_loss) = fit_logit_scale(trainer, corpus, segments)?;
    let Some(average) = trainer.average.take() else {
        return Ok(last_scale);
    };
    trainer.write_weights(&average)?;
    let (average_scale, average_loss) = fit_logit_scale(trainer, corpus, segments)?;
    if average_loss < last_loss {
        return Ok(average_scale);
    }
    trainer.write_weights(last_weights)?;
    Ok(last_scale)
}

/// Returns the logit scale with the lowest loss, and an estimate of that loss.
fn fit_logit_scale(
    trainer: &mut Trainer,
    corpus: &Corpus,
    segments: &[Segment],
) -> Result<(f32, f64)> {
    let [low, middle, high] =
        TRIAL_SCALES.map(|scale| trainer.compute_loss(corpus, segments, scale));
    let (low, middle, high) = (low?, middle?, high?);
    // The loss is convex in the scale. This is the parabola through the three losses, at an offset
    // from -1 to 1.
    let slope = (high - low) / 2.0;
    let curvature = (low + high - 2.0 * middle).max(f64::MIN_POSITIVE);
    // Unlike `clamp`, this turns NaN into 1, which leaves the logits unscaled.
    let offset = f64::min(-slope / curvature, 1.0).max(-1.0);
    let scale = TRIAL_SCALES[1] + offset as f32 * (TRIAL_SCALES[2] - TRIAL_SCALES[1]);
    let loss = middle + slope * offset + curvature * offset * offset / 2.0;
    // Hundredths are enough, and make devices with different rounding agree.
    Ok(((scale * 100.0).round() / 100.0, loss))
}
