//! Constraints on the text of a sample: a pattern, a repetition limit and sentence boundaries.

pub mod lookahead;
pub mod pattern;
pub mod repetition;
pub mod sentence;
