//! The lookup of [`crate::ops::ngrams`] in standard operators: a `Scan` over time, whose body
//! advances every context by one token.
//!
//! A node's *code* is `parent * vocab + token`. Nodes are sorted by code, so a binary search from a
//! parent's first child finds a child. It is unrolled for the maximum child count.

use super::graph::{Axis, BATCH, Graph, create_graph_attribute, create_int_attribute};
use super::proto::DataType;
use crate::model::ngram_trie::{FIRST_KEY, INT8_TABLE_SCALE};
use crate::model::{NgramTable, NgramTrie, Shape};
use crate::ops::KEYS_PER_TOKEN;
use crate::ops::ngrams::{MAX_NGRAM_LENGTH, NGRAM_ROOT, NULL_NODE, Node, WORD_KEY, WORD_ROOT};

pub struct LookupOutputs {
    /// `[time][batch][embed]`: the sum of each position's rows.
    pub sums: String,
    /// `[batch][key]`, in floats: the nodes after the last token.
    pub context: String,
}

/// Adds the lookup. `tokens` is `[time][batch]`, and `context` is `[batch][key]`, as floats.
pub fn add_lookup(
    graph: &mut Graph,
    table: &NgramTable,
    shape: Shape,
    tokens: &str,
    context: &str,
) -> LookupOutputs {
    let context = graph.cast(context, DataType::Int64);
    let attributes = vec![
        create_graph_attribute("body", build_scan_body(&table.trie, shape.vocab)),
        create_int_attribute("num_scan_inputs", 1),
    ];
    let results = graph.add_node("Scan", &[&context, tokens], attributes, 2);
    let last_context = &results[0];
    // [time][batch][key]
    let nodes = &results[1];

    let int8_table = graph.add_constant(&[table.trie.rows(), shape.embed], &table.values);
    // [time][batch][key][embed]
    let rows = graph.apply("Gather", &[&int8_table, nodes]);
    let rows = graph.cast(&rows, DataType::Float);
    let sums = graph.sum(&rows, 2);
    let scale = graph.add_scalar(INT8_TABLE_SCALE);
    LookupOutputs {
        sums: graph.apply("Div", &[&sums, &scale]),
        context: graph.cast(last_context, DataType::Float),
    }
}

/// Builds the body of the `Scan`. It outputs the next context twice: as the loop state, and as the
/// scan output.
fn build_scan_body(trie: &NgramTrie, vocab: usize) -> Graph {
    let axes = [BATCH, Axis::Fixed(KEYS_PER_TOKEN)];
    let mut graph = Graph::new("ngrams");
    let context = graph.add_input("context", DataType::Int64, &axes);
    let token = graph.add_input("token", DataType::Int64, &[BATCH]);
    let parents = add_parents(&mut graph, &context);
    let children = add_child_search(&mut graph, trie, vocab, &parents, &token);
    graph.add_output("next_context", &children, DataType::Int64, &axes);
    graph.add_output("nodes", &children, DataType::Int64, &axes);
    graph
}

/// Adds the computation of each key's parent, `[batch][key]`.
fn add_parents(graph: &mut Graph, context: &str) -> String {
    let ngram_parents = graph.slice_columns(context, 0..MAX_NGRAM_LENGTH - 1);
    let word = graph.slice_columns(context, WORD_KEY..KEYS_PER_TOKEN);
    let null_node = graph.add_scalar(i64::from(NULL_NODE));
    let word_root = graph.add_scalar(i64::from(WORD_ROOT));
    let is_between_words = graph.apply("Equal", &[&word, &null_node]);
    let word = graph.apply("Where", &[&is_between_words, &word_root, &word]);

    let column_shape = graph.apply("Shape", &[&word]);
    let root = graph.add_scalar(i64::from(NGRAM_ROOT));
    let roots = graph.apply("Expand", &[&root, &column_shape]);
    graph.concat_columns(&[roots, ngram_parents, word])
}

/// Adds the search for each parent's child for its sequence's token, which gives `NULL_NODE` if
/// there is none.
fn add_child_search(
    graph: &mut Graph,
    trie: &NgramTrie,
    vocab: usize,
    parents: &str,
    token: &str,
) -> String {
    let nodes = trie.nodes();
    let count_children = |pair: &[Node]| pair[1].first_child - pair[0].first_child;
    let max_child_count = nodes.windows(2).map(count_children).max().unwrap_or(0);
    let search_len = (max_child_count as usize).next_power_of_two();
    let codes = graph.add_vector(&list_codes(trie, vocab, search_len));
    let first_children = Vec::from_iter(nodes.iter().map(|node| node.first_child as i32));
    let first_children = graph.add_vector(&first_children);

    let vocab = graph.add_scalar(vocab as i64);
    let token = graph.unsqueeze(token, 1);
    let target_code = graph.apply("Mul", &[parents, &vocab]);
    let target_code = graph.apply("Add", &[&target_code, &token]);

    // `index` advances to the last node in the search range whose code does not exceed
    // `target_code`.
    let index = graph.apply("Gather", &[&first_children, parents]);
    let mut index = graph.cast(&index, DataType::Int64);
    for power in (0..search_len.ilog2()).rev() {
        let stride = graph.add_scalar(1i64 << power);
        let probe = graph.apply("Add", &[&index, &stride]);
        let code = graph.apply("Gather", &[&codes, &probe]);
        let is_past = graph.apply("Greater", &[&code, &target_code]);
        index = graph.apply("Where", &[&is_past, &index, &probe]);
    }
    let code = graph.apply("Gather", &[&codes, &index]);
    let is_found = graph.apply("Equal", &[&code, &target_code]);
    let null_node = graph.add_scalar(i64::from(NULL_NODE));
    graph.apply("Where", &[&is_found, &index, &null_node])
}

/// Returns each node's code, followed by `search_len` maximal codes for probes past the end.
fn list_codes(trie: &NgramTrie, vocab: usize, search_len: usize) -> Vec<i64> {
    // No search starts before the first key.
    let mut codes = vec![0; FIRST_KEY];
    for key in trie.keys() {
        codes.push(i64::from(key.parent) * vocab as i64 + i64::from(key.token));
    }
    codes.resize(codes.len() + search_len, i64::MAX);
    codes
}
