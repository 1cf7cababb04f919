//! The partial and finished sequences of a search. Extending one takes constant time.

use crate::generate::constraints::repetition::{RepetitionLoop, RepetitionTracker};
use crate::generate::log_sum_exp;
use crate::generate::request::{DecodeRequest, Termination};
use crate::generate::sequence::SequenceState;

/// A token, and the index of the node that precedes it.
#[derive(Clone, Copy)]
pub struct TokenNode {
    parent: Option<u32>,
    token: u16,
}

/// The tokens of all hypotheses of a round, which share their prefixes.
#[derive(Default)]
pub struct TokenTree(Vec<TokenNode>);

impl TokenTree {
    fn add_node(&mut self, parent: Option<u32>, token: u16) -> u32 {
        self.0.push(TokenNode { parent, token });
        self.0.len() as u32 - 1
    }

    fn list_tokens(&self, last_node: u32) -> Vec<u16> {
        let get_node = |index: u32| self.0[index as usize];
        let nodes = std::iter::successors(Some(get_node(last_node)), |it| it.parent.map(get_node));
        let mut tokens: Vec<u16> = nodes.map(|node| node.token).collect();
        tokens.reverse();
        tokens
    }
}

/// A hypothesis with one more token, before it is selected.
#[derive(Clone, Copy)]
pub struct Extension {
    /// The index of the hypothesis.
    pub parent: usize,
    pub token: u16,
    pub dfa_state: u32,
    pub score: Score,
    pub termination: Option<Termination>,
}

#[derive(Clone, Copy)]
pub struct Score {
    /// The model's log-probability of the tokens, before temperature and filters.
    pub log_prob: f64,
    /// The log-probability of the class and the tokens under the sampling distribution, plus
    /// `log_correction`.
    pub log_weight: f64,
    /// The sum of the corrections of resampling.
    pub log_correction: f64,
}

impl Score {
    pub fn add_correction(&mut self, log_correction: f64) {
        self.log_weight += log_correction;
        self.log_correction += log_correction;
    }
}

/// Returns the logarithm of the total weight of `scores`.
pub fn sum_log_weights(scores: impl Iterator<Item = Score> + Clone) -> f64 {
    log_sum_exp(scores.map(|score| score.log_weight))
}

pub struct Hypothesis {
    pub class: usize,
    /// The trailing tokens that the constraints read.
    pub recent_tokens: Vec<u16>,
    pub token_count: usize,
    last_node: Option<u32>,
    pub dfa_state: u32,
    pub score: Score,
    repetition: RepetitionTracker,
    /// Set if the last token reached the repetition limit, so that the next must end the run.
    pub repetition_loop: Option<RepetitionLoop>,
}

impl Hypothesis {
    pub fn new(class: usize, request: &DecodeRequest) -> Self {
        Self {
            class,
            recent_tokens: Vec::new(),
            token_count: 0,
            last_node: None,
            dfa_state: 0,
            score: Score {
                log_prob: 0.0,
                log_weight: request.classes[class].probability.ln(),
                log_correction: 0.0,
            },
            repetition: RepetitionTracker::default(),
            repetition_loop: None,
        }
    }

    pub fn get_next_input(&self, request: &DecodeRequest) -> u32 {
        let last_token = self.recent_tokens.last();
        last_token.map_or_else(|| request.get_first_input(self.class), |it| (*it).into())
    }

    pub fn extend(
        &self,
        extension: &Extension,
        request: &DecodeRequest,
        tree: &mut TokenTree,
    ) -> Self {
        let start = (self.recent_tokens.len()).saturating_sub(request.get_history_len());
        let recent_tokens = [&self.recent_tokens[start..], &[extension.token]].concat();
        let mut repetition = self.repetition;
        let repetition_loop = (request.repetition_limit)
            .and_then(|limit| repetition.advance(&recent_tokens, recent_tokens.len() - 1, limit));
        Self {
            class: self.class,
            recent_tokens,
            token_count: self.token_count + 1,
            last_node: Some(tree.add_node(self.last_node, extension.token)),
            dfa_state: extension.dfa_state,
            score: extension.score,
            repetition,
            repetition_loop,
        }
    }

    pub fn finish(&self, extension: &Extension, tree: &mut TokenTree) -> FinishedHypothesis {
        FinishedHypothesis {
            class: self.class,
            token_count: self.token_count + 1,
            last_node: tree.add_node(self.last_node, extension.token),
            score: extension.score,
            termination: extension.termination.expect("the extension is final"),
            key: None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct FinishedHypothesis {
    class: usize,
    pub token_count: usize,
    last_node: u32,
    pub score: Score,
    termination: Termination,
    key: Option<u64>,
}

impl FinishedHypothesis {
    pub fn to_sequence(self, tree: &TokenTree) -> SequenceState {
        let tokens = tree.list_tokens(self.last_node);
        let mut sequence = SequenceState::from_finished(self.class, tokens, self.termination);
        sequence.log_prob = Some(self.score.log_prob);
        sequence
    }

    /// Returns the hash that identifies the text, computing it with `hash_tokens` only once.
    pub fn get_key(&mut self, tree: &TokenTree, hash_tokens: impl Fn(&[u16]) -> u64) -> u64 {
        let compute_key = || hash_tokens(self.to_sequence(tree).get_text_tokens());
        let key = self.key.unwrap_or_else(compute_key);
        *self.key.insert(key)
    }
}
