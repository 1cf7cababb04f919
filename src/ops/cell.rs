//! The recurrent cell types. Host code depends on a cell only through its [`CellSpec`].

/// The type of a recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Cell {
    /// Long short-term memory.
    Lstm,
    /// Gated recurrent unit, with the reset gate applied after the hidden projection.
    Gru,
}

/// A *slot* is one value per unit and token in a layer's gate buffer: first a pre-activation, then
/// the activated gate, then the pre-activation's gradient. The input projection fills the first
/// `gates` slots and the hidden projection adds to the last `gates`, so all cells share every
/// kernel.
#[derive(Debug)]
pub struct CellSpec {
    /// The name in options, files and kernel sources.
    pub name: &'static str,
    pub slots: usize,
    /// For each gate in PyTorch's order, the slot of its input projection. The list must be a
    /// rotation of `0..gates`.
    pub input_slots: &'static [usize],
    /// Whether the cell state is separate. If not, it is a copy of the hidden state.
    pub has_cell_state: bool,
}

/// Slots `i f g o`.
const LSTM: CellSpec = CellSpec {
    name: "lstm",
    slots: 4,
    input_slots: &[0, 1, 2, 3],
    has_cell_state: true,
};

/// Slots `n(input) r z n(hidden)`: the reset gate scales only the hidden part of `n`.
const GRU: CellSpec = CellSpec {
    name: "gru",
    slots: 4,
    input_slots: &[1, 2, 0],
    has_cell_state: false,
};

impl Cell {
    /// All cell types.
    pub const ALL: &[Self] = &[Self::Lstm, Self::Gru];

    pub(crate) const fn spec(self) -> &'static CellSpec {
        match self {
            Self::Lstm => &LSTM,
            Self::Gru => &GRU,
        }
    }

    /// Returns the name that options and files use.
    pub const fn name(self) -> &'static str {
        self.spec().name
    }

    /// Returns the number of blocks of `hidden_size` rows in each weight matrix.
    pub(crate) const fn gates(self) -> usize {
        self.spec().input_slots.len()
    }

    pub(crate) const fn slots(self) -> usize {
        self.spec().slots
    }

    /// Returns the first slot that the hidden projection adds to.
    pub(crate) const fn first_hidden_slot(self) -> usize {
        self.slots() - self.gates()
    }
}

impl std::fmt::Display for Cell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// The dimensions of one recurrent layer's pass over one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RnnDims {
    pub cell: Cell,
    pub hidden_size: usize,
    pub batch_size: usize,
    pub seq_len: usize,
}

impl RnnDims {
    pub fn token_count(self) -> usize {
        self.batch_size * self.seq_len
    }

    /// Returns the number of values per token in the gate buffer.
    pub fn slot_width(self) -> usize {
        self.cell.slots() * self.hidden_size
    }

    /// Returns the width of a projection's output, which is the row count of a weight matrix.
    pub fn gate_width(self) -> usize {
        self.cell.gates() * self.hidden_size
    }

    /// Returns the length of a layer's state, `[hidden state, cell state][sequence][unit]`.
    pub fn state_len(self) -> usize {
        2 * self.batch_size * self.hidden_size
    }
}
