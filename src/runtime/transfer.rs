//! Typed copies between the host and a device's padded buffers.

use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::Backend;
use crate::error::Result;
use crate::model::{Layout, NgramTable, NgramTrie, Parameters, Pass, State, TensorRole, Weights};
use crate::ops::{Matrix, View};

/// The n-gram table is copied in chunks of this many rows, which stay in the CPU's cache.
const CHUNK_ROWS: usize = 2048;

fn split_into_chunks(table: Matrix) -> impl Iterator<Item = Matrix> {
    let get_chunk = move |first| table.slice_rows(first, CHUNK_ROWS.min(table.rows - first));
    (0..table.rows).step_by(CHUNK_ROWS).map(get_chunk)
}

impl dyn Backend + '_ {
    pub fn write_words(&mut self, view: View, words: &[u32]) -> Result<()> {
        self.write(view, bytemuck::cast_slice(words))
    }

    pub fn read_words(&mut self, view: View) -> Result<Vec<u32>> {
        self.read_values(view)
    }

    fn read_values<T: Pod>(&mut self, view: View) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(view.len);
        self.read(view, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn write_floats(&mut self, view: View, values: &[f32]) -> Result<()> {
        match view.dtype.encode_16_bit(values) {
            Some(bits) => self.write(view, bytemuck::cast_slice(&bits)),
            None => self.write(view, bytemuck::cast_slice(values)),
        }
    }

    pub fn read_floats(&mut self, view: View) -> Result<Vec<f32>> {
        if view.dtype.bytes() == size_of::<f32>() {
            return self.read_values(view);
        }
        Ok(view.dtype.decode_16_bit(&self.read_values(view)?))
    }

    /// Writes to each of the flat buffers `flats` the tensors that fit within its length.
    pub fn write_tensors(
        &mut self,
        layout: &Layout,
        flats: &[View],
        weights: &Weights,
    ) -> Result<()> {
        for role in layout.shape.roles() {
            let values = layout.pack(weights, role);
            let end = layout.span(role).end;
            for flat in flats.iter().filter(|flat| end <= flat.len) {
                self.write_floats(layout.part(*flat, role), &values)?;
            }
        }
        Ok(())
    }

    /// Writes all of a model's weights, including its n-grams.
    pub fn write_weights(&mut self, parameters: &Parameters, weights: &Weights) -> Result<()> {
        if let (Some(views), Some(ngrams)) = (parameters.ngrams, &weights.ngrams) {
            self.write_trie(views.trie, &ngrams.trie)?;
            let widen = |byte: i8| i16::from(byte) << 8;
            self.write_table(views.table, weights.shape.embed, &ngrams.values, widen)?;
        }
        self.write_tensors(&parameters.layout, &parameters.copies(), weights)
    }

    /// Replaces the weights at `offset` in the layout.
    pub fn write_parameters(
        &mut self,
        parameters: &Parameters,
        offset: usize,
        values: &[f32],
    ) -> Result<()> {
        for flat in parameters.copies() {
            self.write_floats(flat.slice(offset, values.len()), values)?;
        }
        Ok(())
    }

    pub fn read_tensor(
        &mut self,
        layout: &Layout,
        flat: View,
        role: TensorRole,
    ) -> Result<Vec<f32>> {
        Ok(layout.unpack(self.read_floats(layout.part(flat, role))?, role))
    }

    pub fn read_tensors(&mut self, layout: &Layout, flat: View) -> Result<Weights> {
        Weights::try_from_fn(layout.shape, |role| self.read_tensor(layout, flat, role))
    }

    pub fn write_trie(&mut self, view: View, trie: &NgramTrie) -> Result<()> {
        self.write(view, bytemuck::cast_slice(trie.nodes()))
    }

    /// Fills the n-gram table from `values`, which are `[row][embed]` without padding.
    pub fn write_table<T: Copy>(
        &mut self,
        table: Matrix,
        embed: usize,
        values: &[T],
        convert: impl Fn(T) -> i16,
    ) -> Result<()> {
        let mut padded = vec![0; CHUNK_ROWS.min(table.rows) * table.cols];
        for (chunk, values) in split_into_chunks(table).zip(values.chunks(CHUNK_ROWS * embed)) {
            for (row, values) in padded.chunks_mut(table.cols).zip(values.chunks(embed)) {
                for (fixed, value) in row.iter_mut().zip(values) {
                    *fixed = convert(*value);
                }
            }
            self.write(chunk.view, bytemuck::cast_slice(&padded[..chunk.view.len]))?;
        }
        Ok(())
    }

    pub fn clear_table(&mut self, table: Matrix) -> Result<()> {
        let zeros = vec![0; CHUNK_ROWS.min(table.rows) * table.cols * size_of::<i16>()];
        for chunk in split_into_chunks(table) {
            self.write(chunk.view, &zeros[..chunk.view.bytes()])?;
        }
        Ok(())
    }

    /// Reads the n-gram table as `[row][embed]`, the inverse of `write_table`.
    pub fn read_table<T>(
        &mut self,
        table: Matrix,
        embed: usize,
        convert: impl Fn(i16) -> T,
    ) -> Result<Vec<T>> {
        let mut values = Vec::with_capacity(table.rows * embed);
        for chunk in split_into_chunks(table) {
            for row in self.read_values::<i16>(chunk.view)?.chunks(table.cols) {
                values.extend(row[..embed].iter().map(|fixed| convert(*fixed)));
            }
        }
        Ok(values)
    }

    /// Reads the n-gram table as a model stores it, with each value rounded to its high byte.
    pub fn read_ngrams(
        &mut self,
        table: Matrix,
        embed: usize,
        trie: &Arc<NgramTrie>,
    ) -> Result<NgramTable> {
        let round = |fixed: i16| (fixed.saturating_add(1 << 7) >> 8) as i8;
        Ok(NgramTable {
            trie: trie.clone(),
            values: Arc::new(self.read_table(table, embed, round)?),
        })
    }

    pub fn read_state(&mut self, pass: &Pass) -> Result<State> {
        let mut state = State::zero(pass.parameters.layout.shape, pass.dims.batch_size);
        state.values = self.read_layer_states(pass)?;
        if let Some(lookup) = pass.lookup {
            state.contexts = self.read_words(lookup.ngrams.contexts)?;
        }
        Ok(state)
    }

    pub fn write_state(&mut self, pass: &Pass, state: &State) -> Result<()> {
        if let Some(lookup) = pass.lookup {
            self.write_words(lookup.ngrams.contexts, &state.contexts)?;
        }
        self.write_layer_states(pass, &state.values)
    }

    /// Returns `[layer][hidden state, cell state][row][unit]`, without padding.
    pub fn read_layer_states(&mut self, pass: &Pass) -> Result<Vec<f32>> {
        let padded = self.read_floats(pass.states)?;
        let hidden = pass.parameters.layout.shape.hidden;
        let rows = iter_state_row_offsets(pass).map(|start| &padded[start..][..hidden]);
        Ok(rows.collect::<Vec<_>>().concat())
    }

    pub fn write_layer_states(&mut self, pass: &Pass, state: &[f32]) -> Result<()> {
        let mut padded = vec![0.0; pass.states.len];
        let hidden = pass.parameters.layout.shape.hidden;
        for (start, row) in iter_state_row_offsets(pass).zip(state.chunks(hidden)) {
            padded[start..][..hidden].copy_from_slice(row);
        }
        self.write_floats(pass.states, &padded)
    }
}

/// Returns the offset of each row of each layer's hidden state and cell state in `pass.states`.
fn iter_state_row_offsets(pass: &Pass) -> impl Iterator<Item = usize> {
    pass.layers.iter().flat_map(|layer| {
        let View { offset, len, .. } = layer.state;
        (offset..offset + len).step_by(pass.dims.hidden_size)
    })
}
