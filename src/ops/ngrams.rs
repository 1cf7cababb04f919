//! The operations on an embedding table of character n-grams.
//!
//! At each position a sequence has [`KEYS_PER_TOKEN`] *keys*: its last 1, 2, … [`MAX_NGRAM_LENGTH`]
//! characters, and the current word prefix. In the trie, a key's node is a child of the node of
//! that key without its last token. A sequence's *context* is its nodes at the last position, so a
//! token advances each key with one lookup:
//!
//! ```text
//! parent of key 0         = NGRAM_ROOT
//! parent of key k         = context[k - 1]
//! parent of the word key  = context[WORD_KEY], or WORD_ROOT if that is NULL_NODE
//! new context[key]        = the parent's child for the token, or NULL_NODE
//! ```
//!
//! A node's id is also its row in the table. [`NULL_NODE`] is zero, has no children and has a zero
//! row, so a zeroed context is an empty history.

use super::buffer::{Matrix, View};

pub const MAX_NGRAM_LENGTH: usize = 7;
pub const WORD_KEY: usize = MAX_NGRAM_LENGTH;
pub const KEYS_PER_TOKEN: usize = MAX_NGRAM_LENGTH + 1;

pub const NULL_NODE: u32 = 0;
pub const NGRAM_ROOT: u32 = 1;
pub const WORD_ROOT: u32 = 2;

/// The table's 16-bit fixed-point representation of 1.0, which gives a range of ±2.
pub const TABLE_SCALE: f32 = 16_384.0;

/// One node of the trie. Its children are contiguous, sorted by token, and end at the next node's
/// `first_child`. The last node is a sentinel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Node {
    pub token: u32,
    pub first_child: u32,
}

impl Node {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();
}

/// Returns the child of `parent` for `token`, or [`NULL_NODE`].
#[inline(always)]
pub fn find_child(nodes: &[Node], parent: u32, token: u32) -> u32 {
    let first = nodes[parent as usize].first_child;
    let end = nodes[parent as usize + 1].first_child;
    let children = &nodes[first as usize..end as usize];
    let child_index = children.binary_search_by_key(&token, |node| node.token);
    child_index.map_or(NULL_NODE, |index| first + index as u32)
}

/// Advances `context` by `token`. `kernels/ngrams.cuh` and `shaders/ngrams.wgsl` mirror this.
#[inline(always)]
pub fn advance_context(nodes: &[Node], context: &mut [u32; KEYS_PER_TOKEN], token: u32) {
    let mut parents = [NGRAM_ROOT; KEYS_PER_TOKEN];
    parents[1..MAX_NGRAM_LENGTH].copy_from_slice(&context[..MAX_NGRAM_LENGTH - 1]);
    parents[WORD_KEY] = match context[WORD_KEY] {
        NULL_NODE => WORD_ROOT,
        node => node,
    };
    for key in 0..KEYS_PER_TOKEN {
        context[key] = find_child(nodes, parents[key], token);
    }
}

/// A model's n-gram trie and table on the device, and the contexts of a batch.
#[derive(Clone, Copy, Debug)]
pub struct NgramBuffers {
    /// The [`Node`]s as `u32` words: one per table row, and the sentinel. They have been validated,
    /// so every child exists.
    pub trie: View,
    /// `[table row][embed]`, i16.
    pub table: Matrix,
    /// `[sequence][key]`, carried from run to run.
    pub contexts: View,
}

/// Advances each sequence's context over its tokens and writes the nodes that it reaches. A token
/// with [`RESET`](super::RESET) first zeroes the context.
#[derive(Clone, Debug)]
pub struct FindNgrams {
    pub ngrams: NgramBuffers,
    /// `[time step][sequence]`
    pub tokens: View,
    /// `[time step][sequence][key]`
    pub node_ids: View,
}

impl FindNgrams {
    pub fn batch_size(&self) -> usize {
        self.ngrams.contexts.len / KEYS_PER_TOKEN
    }
}

/// Computes `result[position] += Σ table[node_ids[position][key]] / TABLE_SCALE`, summed as
/// integers. The row of [`NULL_NODE`] is zero, so a backend may add or skip it.
#[derive(Clone, Debug)]
pub struct AddNgrams {
    pub table: Matrix,
    pub node_ids: View,
    /// `[position][embed]`, in the compute dtype.
    pub result: Matrix,
}

/// The table's sparse gradient, accumulated over the micro-batches of one batch.
///
/// An *entry* is one key at one position of the whole batch, with the index `position *
/// KEYS_PER_TOKEN + key`. The entries of one table row form a linked list. Gradients are integers,
/// so their sum does not depend on the order in which a device's threads linked them.
#[derive(Clone, Copy, Debug)]
pub struct SparseGradients {
    /// `[position][embed]`, i16: the gradient of the first layer's input.
    pub gradients: Matrix,
    /// `[entry]`: the entry's table row, or [`NULL_NODE`], which is in no list.
    pub entry_rows: View,
    /// `[entry]`: the index of the next entry in its list plus one, or zero at the end.
    pub next_entries: View,
    /// `[table row]`: the index of the list's first entry plus one. It is zero between batches.
    pub list_heads: View,
}

/// Adds one micro-batch to [`SparseGradients`]. Its token `(time_step, sequence)` has the position
/// `(params.first_row + sequence) * seq_len + time_step` there. Sequences past the end of the batch
/// are skipped.
#[derive(Clone, Debug)]
pub struct RecordNgramGradients {
    /// `[time step][sequence][key]`
    pub node_ids: View,
    /// `[time step][sequence][embed]`, in the compute dtype.
    pub gradient: Matrix,
    pub batch_size: usize,
    /// Gradients are multiplied by this, rounded to nearest and clamped to ±32,767.
    pub scale: f32,
    pub sparse_gradients: SparseGradients,
    pub params: View,
}

/// Row-wise Adagrad on the table rows that the batch used. One entry of each list updates its row:
///
/// ```text
/// sum       = Σ gradients[entry / KEYS_PER_TOKEN] over the row's list, in wrapping i32
/// squares  += mean(sum²)
/// step      = TABLE_SCALE * learning_rate * params.ngram_lr_scale * sum / sqrt(squares + epsilon)
/// table    -= round(step), where both the step and the result saturate
/// ```
///
/// It always zeroes `list_heads[row]`, but changes nothing else if `squared_norm` is not finite.
#[derive(Clone, Debug)]
pub struct UpdateNgrams {
    pub sparse_gradients: SparseGradients,
    pub table: Matrix,
    /// `[table row]`, f32.
    pub squared_gradient_sums: View,
    pub learning_rate: f32,
    pub epsilon: f32,
    /// The squared norm of the dense weights' gradient.
    pub squared_norm: View,
    pub params: View,
}
