//! Writes a model as an ONNX graph of standard operators.
//!
//! `proto` defines the protobuf messages, `graph` is a graph builder, `network` builds the model's
//! graph, and `ngrams` builds its n-gram lookup.

mod file;
mod graph;
mod network;
mod ngrams;
mod proto;
