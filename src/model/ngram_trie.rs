//! The trie of a model's n-grams and word prefixes, and their embedding table, on the host.

use std::sync::Arc;

use crate::ops::KEYS_PER_TOKEN;
use crate::ops::ngrams::{self, NULL_NODE, Node, WORD_ROOT};

/// The id of the first key's node. The null node and the two roots precede it.
pub const FIRST_KEY: usize = WORD_ROOT as usize + 1;
/// Node ids are exact in f32, so that a context can be stored in a float tensor.
pub const MAX_ROWS: usize = 1 << 24;
/// The int8 representation of 1.0. A model keeps the high byte of each 16-bit training value.
pub const INT8_TABLE_SCALE: f32 = ngrams::TABLE_SCALE / 256.0;

/// One key, as a model file stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// The node of the key without its last token.
    pub parent: u32,
    pub token: u16,
}

/// A trie of keys, as [`ngrams`] describes it. Every child id refers to an existing node.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramTrie {
    nodes: Vec<Node>,
}

impl NgramTrie {
    /// Builds the trie from `keys`, the nodes from [`FIRST_KEY`] on, sorted by parent and then by
    /// token.
    pub fn new(
        keys: impl ExactSizeIterator<Item = Key>,
        vocab: usize,
    ) -> Result<Self, &'static str> {
        let len = FIRST_KEY + keys.len();
        if len > MAX_ROWS {
            return Err("the n-gram table has more than 16,777,216 rows");
        }
        let leaf = Node {
            token: 0,
            first_child: len as u32,
        };
        let mut nodes = vec![leaf; len + 1];

        let mut previous: Option<Key> = None;
        // `first_child` is set for every node below this id.
        let mut linked_count = 0;
        for (index, key) in (FIRST_KEY..).zip(keys) {
            let parent = key.parent as usize;
            let is_sorted = previous
                .is_none_or(|previous| (previous.parent, previous.token) < (key.parent, key.token));
            if !is_sorted || key.parent == NULL_NODE || parent >= index {
                return Err("the n-grams are not sorted by parent and token");
            }
            if usize::from(key.token) >= vocab {
                return Err("an n-gram has a token outside the vocabulary");
            }
            while linked_count <= parent {
                nodes[linked_count].first_child = index as u32;
                linked_count += 1;
            }
            nodes[index].token = key.token.into();
            previous = Some(key);
        }
        Ok(Self { nodes })
    }

    /// Returns the keys that [`Self::new`] takes.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let node_pairs = self.nodes.windows(2).zip(0..);
        node_pairs.flat_map(move |(pair, parent)| {
            let children = &self.nodes[pair[0].first_child as usize..pair[1].first_child as usize];
            children.iter().map(move |node| Key {
                parent,
                token: node.token as u16,
            })
        })
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Returns the row count of the table, which has one row per node.
    pub fn rows(&self) -> usize {
        self.nodes.len() - 1
    }

    /// Returns whether every node id in `contexts` exists.
    pub fn contains_nodes(&self, contexts: &[u32]) -> bool {
        contexts.iter().all(|node| (*node as usize) < self.rows())
    }

    pub fn advance(&self, context: &mut [u32; KEYS_PER_TOKEN], token: u32) {
        ngrams::advance_context(&self.nodes, context, token);
    }
}

/// A model's n-gram trie and table. Clones share them, because they are most of the model's size.
#[derive(Clone, Debug, PartialEq)]
pub struct NgramTable {
    pub trie: Arc<NgramTrie>,
    /// `[row][embed]`, scaled by [`INT8_TABLE_SCALE`]. The rows before [`FIRST_KEY`] are zero.
    pub values: Arc<Vec<i8>>,
}

impl NgramTable {
    /// Returns the table as f32.
    pub fn dequantize(&self) -> Vec<f32> {
        self.values
            .iter()
            .map(|byte| f32::from(*byte) / INT8_TABLE_SCALE)
            .collect()
    }

    pub fn empty(trie: Arc<NgramTrie>, embed: usize) -> Self {
        Self {
            values: Arc::new(vec![0; trie.rows() * embed]),
            trie,
        }
    }
}
