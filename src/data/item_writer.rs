//! Serializes rows as a corpus stores them: the label's character, the text and [`ITEM_END`].

use std::collections::HashMap;

use super::input::BLOCK_BYTES;
use super::item_schema::{ITEM_END, Label, MAX_LABELS, get_label_char, get_label_index};
use super::normalize::fold_name;
use super::quote::quote;
use super::row::Row;
use super::version::DataVersion;
use crate::error::{Error, Result};
use crate::message::{OptionName, message};

/// Assigns an index to each class, and counts its items.
pub struct LabelCounter {
    pub labels: Vec<Label>,
    /// Has every spelling that has occurred.
    index_by_name: HashMap<String, usize>,
    /// Is `None` if every spelling is a class of its own.
    index_by_folded_name: Option<HashMap<String, usize>>,
    /// Describes the first two spellings that were merged.
    pub notice: Option<String>,
}

impl LabelCounter {
    pub fn new(base_labels: &[Label], version: DataVersion) -> Self {
        let names = || base_labels.iter().map(|label| label.name.clone());
        let folded_names = names().map(|name| fold_name(&name));
        Self {
            labels: names().map(|name| Label { name, count: 0 }).collect(),
            index_by_name: names().zip(0..).collect(),
            index_by_folded_name: (version >= DataVersion::V3)
                .then(|| folded_names.zip(0..).collect()),
            notice: None,
        }
    }

    /// Counts an item of the class `name`, and returns the class's index.
    fn count_item(&mut self, name: &str) -> Result<usize> {
        let index = match self.index_by_name.get(name) {
            Some(index) => *index,
            None => self.add_spelling(name)?,
        };
        self.labels[index].count += 1;
        Ok(index)
    }

    fn add_spelling(&mut self, name: &str) -> Result<usize> {
        let next_index = self.labels.len();
        let index = match &mut self.index_by_folded_name {
            Some(indices) => *indices.entry(fold_name(name)).or_insert(next_index),
            None => next_index,
        };
        if let Some(label) = self.labels.get(index) {
            self.notice.get_or_insert_with(|| {
                format!(
                    "labels that differ only in case or white space are one class, such as {} and {}",
                    quote(&label.name),
                    quote(name)
                )
            });
        } else if index == MAX_LABELS {
            return Err(Error::text(message![
                OptionName("label"),
                format!(
                    " names a column with over {MAX_LABELS} different values, the limit on classes"
                ),
            ]));
        } else {
            let name = name.to_owned();
            self.labels.push(Label { name, count: 0 });
        }
        self.index_by_name.insert(name.to_owned(), index);
        Ok(index)
    }
}

/// Passes items to `visit` in non-empty blocks, because most are too short to amortize a call.
pub struct ItemWriter<'a> {
    visit: &'a mut dyn FnMut(&str) -> Result<()>,
    label_counter: &'a mut LabelCounter,
    block: String,
}

impl<'a> ItemWriter<'a> {
    pub fn new(
        visit: &'a mut dyn FnMut(&str) -> Result<()>,
        label_counter: &'a mut LabelCounter,
    ) -> Self {
        Self {
            visit,
            label_counter,
            block: String::new(),
        }
    }

    /// Writes a row whose text is not empty.
    pub fn write(
        &mut self,
        Row {
            text, label, line, ..
        }: Row,
    ) -> Result<()> {
        if let Some(label) = label {
            if !text.is_ascii() && text.chars().any(|char| get_label_index(char).is_some()) {
                return Err(Error::text(format!(
                    "the item on line {line} has a character from U+100000 on, which is reserved \
                     for labels"
                )));
            }
            (self.block).push(get_label_char(self.label_counter.count_item(label)?));
        }
        if self.block.len() + text.len() < BLOCK_BYTES {
            self.block += text;
        } else {
            self.flush()?;
            (self.visit)(text)?;
        }
        self.block.push(ITEM_END);
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        if !self.block.is_empty() {
            (self.visit)(&self.block)?;
            self.block.clear();
        }
        Ok(())
    }
}
