//! Reads texts, tokenizes them, and splits them into training and validation segments.
//!
//! `input` turns each [`Text`] into decoded documents. `reader` normalizes them and, for a list,
//! takes its rows from `line_splitter` or `table`. `load` builds a [`Corpus`] from the result, and
//! `split` divides that.

mod corpus;
mod input;
mod item_schema;
mod item_writer;
mod line_splitter;
mod load;
mod mode;
mod normalize;
mod parse_options;
mod quote;
mod reader;
mod row;
mod segment;
mod split;
mod symbols;
mod table;
mod version;
mod vocabulary;

pub use corpus::{Corpus, Document};
pub use input::{OutputFileKind, Text};
pub use item_schema::{ITEM_END, ItemSchema, Label, get_label_char, to_display_text};
pub use mode::Mode;
pub use normalize::normalize_text;
pub use parse_options::{Format, LoadOptions, ParseOptions};
pub use quote::{quote, quote_char, unescape};
pub use reader::{RowEvent, TextReader};
pub use row::RowOptions;
pub use segment::{Segment, split_into_segments};
pub use split::{Split, ValSplit};
pub use version::DataVersion;
pub use vocabulary::{MAX_VOCAB, Vocabulary};
