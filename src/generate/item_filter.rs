//! Rejects items of a list that are malformed, too long, empty or not new.

use std::collections::HashSet;
use std::sync::Arc;

use super::chunk::FinishReason;
use super::request::DecodeRequest;
use super::sequence::SequenceState;
use crate::eval::novelty::KnownItems;

/// Generation stops after this many consecutive rejections. At an acceptance rate of 1%, that
/// happens once in half a billion items.
const MAX_CONSECUTIVE_REJECTIONS: usize = 2000;

/// The number of rejected items of a list, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct RejectionCounts {
    /// Items that occur in the known texts.
    pub copies: usize,
    /// Items that had already been returned.
    pub duplicates: usize,
    /// Items that did not end within the length.
    pub too_long: usize,
    /// Items without a character.
    pub empty: usize,
    /// Items in which the model generated a label in place of a character.
    pub malformed: usize,
}

#[derive(Default)]
pub struct ItemFilter {
    /// If set, copies and duplicates are rejected.
    pub known_items: Option<Arc<KnownItems>>,
    /// Whether every sample is the same item, so that one rejection is final.
    is_deterministic: bool,
    /// The fingerprints of the accepted items, recorded only with `known_items`.
    accepted_fingerprints: HashSet<u64>,
    consecutive_rejections: usize,
    pub rejection_counts: RejectionCounts,
}

impl ItemFilter {
    pub fn new(is_deterministic: bool) -> Self {
        Self {
            is_deterministic,
            ..Self::default()
        }
    }

    /// Returns whether `item` is accepted, and counts it otherwise.
    pub fn accept_item(&mut self, item: &SequenceState, request: &DecodeRequest) -> bool {
        let is_truncated = item.get_finish_reason() == Some(FinishReason::Length);
        let is_empty = request.prompt.is_empty() && item.get_char_count() == 0;
        // A truncated item is only a prefix, so it cannot be compared with whole items.
        let known_items = self.known_items.as_ref().filter(|_| !is_truncated);
        let lookup = known_items.map(|known_items| {
            let fingerprint = request.compute_fingerprint(item.get_text_tokens());
            (fingerprint, known_items.contains(fingerprint))
        });
        let counts = &mut self.rejection_counts;
        let count = match lookup {
            _ if item.is_malformed => &mut counts.malformed,
            _ if is_truncated && request.rejects_long_items => &mut counts.too_long,
            _ if is_empty && !is_truncated => &mut counts.empty,
            Some((_, true)) => &mut counts.copies,
            Some((fingerprint, _)) if !self.accepted_fingerprints.insert(fingerprint) => {
                &mut counts.duplicates
            }
            _ => {
                self.consecutive_rejections = 0;
                return true;
            }
        };
        *count += 1;
        self.consecutive_rejections += 1;
        false
    }

    pub fn is_rejection_limit_reached(&self) -> bool {
        let limit = match self.is_deterministic {
            true => 1,
            false => MAX_CONSECUTIVE_REJECTIONS,
        };
        self.consecutive_rejections >= limit
    }
}
