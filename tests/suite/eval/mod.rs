//! Tests of `src/eval`.

mod classification;
mod inspect;
mod novelty;
mod rows;
mod scores;
