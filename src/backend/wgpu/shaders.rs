//! The WGSL files of `shaders/`, embedded in the binary.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::backend::embedded::{File, files};
use crate::ops::Cell;

const FILES: &[File] = files![
    directory: "shaders",
    suffix: ".wgsl",
    "cell",
    "cells/gru",
    "cells/lstm",
    "column_sums",
    "common",
    "cross_entropy",
    "dropout",
    "fixed_point",
    "gate_buffer",
    "gather",
    "generate",
    "generate_input_lookup",
    "generate_input_ngrams",
    "matmul",
    "matmul_epilogue",
    "matmul_split_k",
    "matmul_split_k_reduce",
    "ngrams_add",
    "ngrams_clear",
    "ngrams_find",
    "ngrams_record",
    "ngrams_scatter",
    "ngrams_sums",
    "ngrams_table",
    "ngrams_trie",
    "ngrams_update",
    "optimizer",
    "optimizer/adamw",
    "optimizer/apply_update",
    "optimizer/momentum",
    "optimizer/normalize",
    "optimizer/weights",
    "reduce",
    "reduce_subgroups",
    "reduce_tree",
    "sample_token",
    "sampling",
    "sequence_backward",
    "sequence_forward",
    "sequence_matmul",
    "sequence_scalar",
    "sequence_vec4",
    "squared_norm",
    "step_backward",
    "step_forward",
    "step_init",
    "step_matmul",
    "step_state",
    "submission_checksum",
    "transpose",
    "units_scalar",
    "units_vec4",
    "weight_block",
];

fn find_file(name: &str) -> &'static File {
    let file = FILES.iter().find(|file| file.name == name);
    file.unwrap_or_else(|| panic!("shaders/{name}.wgsl is not listed in `FILES`"))
}

pub fn get_source(name: &str) -> &'static str {
    find_file(name).text
}

/// Returns the name of the file that implements `cell`.
pub fn get_cell_file(cell: Cell) -> &'static str {
    find_file(&format!("cells/{}", cell.name())).name
}

/// Returns a hash of all the shader files.
pub fn hash_sources() -> u64 {
    FILES.iter().fold(0, |hash, file| {
        xxh3_64_with_seed(file.text.as_bytes(), hash)
    })
}
