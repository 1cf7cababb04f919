//! Selects a subset of weighted candidates: the top k, or an unbiased sample.

use crate::random;

#[derive(Clone, Copy)]
pub struct Candidate {
    pub log_weight: f64,
    /// A small index. Candidates of one group have similar probabilities of reaching a match.
    pub group: u32,
}

/// A selected candidate.
pub struct Selection {
    pub index: usize,
    /// The logarithm of the factor on its weight, which is its inverse inclusion probability.
    pub log_correction: f64,
}

/// Returns the indices of the `count` highest `values`, unordered, and the next highest value.
fn partition_top_k(values: &[f64], count: usize) -> (Vec<usize>, Option<f64>) {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    if count >= values.len() {
        return (indices, None);
    }
    let descending = |a: &usize, b: &usize| values[*b].total_cmp(&values[*a]).then(a.cmp(b));
    let next_value = values[*indices.select_nth_unstable_by(count, descending).1];
    indices.truncate(count);
    (indices, Some(next_value))
}

pub fn select_top_k(candidates: &[Candidate], count: usize) -> Vec<Selection> {
    let log_weights = Vec::from_iter(candidates.iter().map(|candidate| candidate.log_weight));
    let (indices, _) = partition_top_k(&log_weights, count);
    let create_selection = |index| Selection {
        index,
        log_correction: 0.0,
    };
    indices.into_iter().map(create_selection).collect()
}

/// The candidates' weights, normalised within each group so that no group underflows.
struct GroupWeights {
    /// `[candidate]`: its fraction of its group's weight.
    fractions: Vec<f64>,
    /// `[group]`: negative infinity for a group without candidates.
    log_totals: Vec<f64>,
}

impl GroupWeights {
    fn new(candidates: &[Candidate]) -> Self {
        let groups = candidates.iter().map(|candidate| candidate.group as usize);
        let group_count = groups.clone().max().map_or(0, |group| group + 1);
        let mut maxima = vec![f64::NEG_INFINITY; group_count];
        for (candidate, group) in candidates.iter().zip(groups.clone()) {
            maxima[group] = maxima[group].max(candidate.log_weight);
        }
        let mut totals = vec![0.0; group_count];
        let mut fractions = Vec::with_capacity(candidates.len());
        for (candidate, group) in candidates.iter().zip(groups.clone()) {
            let weight = (candidate.log_weight - maxima[group]).exp();
            totals[group] += weight;
            fractions.push(weight);
        }
        for (fraction, group) in fractions.iter_mut().zip(groups) {
            *fraction /= totals[group];
        }
        let log_totals = (maxima.iter().zip(totals)).map(|(max, total)| max + f64::ln(total));
        Self {
            fractions,
            log_totals: log_totals.collect(),
        }
    }
}

/// A counter-based random number generator.
pub struct Rng {
    key: u32,
    counter: u64,
}

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self {
            key: random::derive_key(seed),
            counter: 0,
        }
    }

    /// Returns a value in the open interval from 0 to 1.
    fn sample_uniform(&mut self) -> f64 {
        self.counter += 1;
        let key = random::hash_index(self.key, (self.counter >> u32::BITS) as u32);
        let word = random::hash_index(key, self.counter as u32);
        (f64::from(word) + 0.5) / (f64::from(u32::MAX) + 1.0)
    }

    /// Selects `count` distinct candidates by priority sampling (Duffield, Lund and Thorup). The
    /// corrected weights are an unbiased estimate of the weight of any set of candidates.
    ///
    /// Half of the sample is allocated by weight, and half equally to the groups. So a group that
    /// is improbable so far, but may be the only one to reach a match, is not eliminated.
    pub fn priority_sample(&mut self, candidates: &[Candidate], count: usize) -> Vec<Selection> {
        if candidates.len() <= count {
            return select_top_k(candidates, count);
        }
        let GroupWeights {
            fractions,
            log_totals,
        } = GroupWeights::new(candidates);
        let log_total = crate::generate::log_sum_exp(log_totals.iter().copied());
        let group_count = log_totals.iter().filter(|log| log.is_finite()).count();
        let allocate = |log: &f64| 1.0 / group_count as f64 + (log - log_total).exp();
        let allocations: Vec<f64> = log_totals.iter().map(allocate).collect();

        let get_size = |index: usize| {
            let size = fractions[index] * allocations[candidates[index].group as usize];
            size.max(f64::MIN_POSITIVE)
        };
        let priorities = (0..candidates.len()).map(|index| get_size(index) / self.sample_uniform());
        let (indices, threshold) = partition_top_k(&Vec::from_iter(priorities), count);
        let create_selection = |index| Selection {
            index,
            log_correction: (threshold.unwrap_or(0.0) / get_size(index)).max(1.0).ln(),
        };
        indices.into_iter().map(create_selection).collect()
    }

    /// Selects one candidate per group, in proportion to weight. It gets its group's whole weight.
    pub fn stratified_sample(&mut self, candidates: &[Candidate]) -> Vec<Selection> {
        let weights = GroupWeights::new(candidates);
        let mut quantiles =
            Vec::from_iter(weights.log_totals.iter().map(|_| self.sample_uniform()));
        let mut selections = Vec::new();
        for (index, (candidate, fraction)) in candidates.iter().zip(weights.fractions).enumerate() {
            let quantile = &mut quantiles[candidate.group as usize];
            if (0.0..fraction).contains(quantile) {
                selections.push(Selection {
                    index,
                    log_correction: -fraction.ln(),
                });
            }
            *quantile -= fraction;
        }
        selections
    }

    /// Returns `count` indices in random order, distributed as `probabilities`. The quantiles are
    /// evenly spaced, so only an index with a probability over `1 / count` can occur twice.
    pub fn systematic_resample(&mut self, probabilities: &[f64], count: usize) -> Vec<usize> {
        let mut indices = Vec::new();
        let mut cumulative_count = self.sample_uniform();
        for (index, probability) in probabilities.iter().enumerate() {
            cumulative_count += probability * count as f64;
            indices.resize(cumulative_count as usize, index);
        }
        for last in (1..indices.len()).rev() {
            indices.swap(last, (self.sample_uniform() * (last + 1) as f64) as usize);
        }
        indices
    }
}
