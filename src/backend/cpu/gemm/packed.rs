//! The memory layouts and number formats in which the microkernels read their inputs.
//!
//! A *line* is a row of `lhs` or a column of `rhs`. It is divided into *blocks* that fit L1, each a
//! header word with its scale, followed by its data words. Lines have one of two layouts:
//! - spaced: `[block][line][word]`, with [`LINE_SPACING`] words for each block of a line;
//! - in *panels* of [`LANES`] lines: `[panel][block][word][line]`.

use crate::backend::cpu::math::LANES;

/// The most words in a block, after its header.
pub const BLOCK_WORDS: usize = 128;
/// A constant stride saves the microkernels registers.
pub const LINE_SPACING: usize = BLOCK_WORDS + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "no processor has them all")]
pub enum Format {
    F32,
    Bf16,
    /// Each block is scaled to an L2 norm of 2^15. No dot product of two blocks can then overflow
    /// 32 bits, and a typical value keeps 11 bits where bf16 keeps 8.
    I16,
    /// Four bytes per word, each block scaled to its largest magnitude.
    I8,
    /// The `lhs` for [`Self::SummedI8`]: `I8` plus 128, since x86 multiplies unsigned bytes by
    /// signed ones.
    U8,
    /// `I8` with the correction for that offset. The header's high 16 bits are the scale, and its
    /// low ones are [`SUM_BIAS`] minus the sum of the block's values.
    SummedI8,
    /// The `rhs` for x86 without VNNI: bytes plus 128, scaled so that [`GROUP_WORDS`] words can be
    /// summed in 16 bits. See [`super::quantize_grouped`].
    GroupedU8,
    /// The `lhs` for [`Self::GroupedU8`]: signed, with a correction word before each group.
    GroupedI8,
}

/// No block of 256 values up to [`MAX_I8`] sums to more.
pub const SUM_BIAS: u32 = 1 << 15;
/// The bits of a [`Format::SummedI8`] header that hold the scale.
pub const SCALE_BITS: u32 = 0xffff_0000;
/// What [`Format::U8`] adds, as a power of two.
pub const UNSIGNED_SHIFT: u32 = 7;
pub const MAX_I8: f32 = 127.0;

/// The data words of a group, in the grouped formats.
pub const GROUP_WORDS: usize = 8;
/// Keeps the factor of a block of zeros finite.
pub const MIN_MAGNITUDE: f32 = 1e-15;

impl Format {
    #[inline(always)]
    pub fn values_per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 | Self::I16 => 2,
            Self::I8 | Self::U8 | Self::SummedI8 | Self::GroupedI8 | Self::GroupedU8 => 4,
        }
    }

    #[inline(always)]
    pub fn is_int8(self) -> bool {
        self.values_per_word() == 4
    }

    /// Returns the values of a full block, which are the same for both inputs of a matmul.
    #[inline(always)]
    fn block_values(self) -> usize {
        BLOCK_WORDS * self.values_per_word().min(2)
    }

    /// Returns the words that hold `values` values, without headers.
    #[inline(always)]
    fn count_words(self, values: usize) -> usize {
        let words = values.div_ceil(self.values_per_word());
        match self {
            Self::GroupedI8 => words + words.div_ceil(GROUP_WORDS),
            _ => words,
        }
    }

    /// Returns the words of a full block, after its header.
    #[inline(always)]
    pub fn block_words(self) -> usize {
        self.count_words(self.block_values())
    }
}

/// The format and length of a packed matrix's lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineLayout {
    pub format: Format,
    pub values: usize,
}

/// One block of a line.
#[derive(Clone, Copy)]
pub struct Block {
    pub index: usize,
    /// The words of the line before this block's header.
    pub start: usize,
    /// The words after the header.
    pub words: usize,
}

impl LineLayout {
    /// Returns the layout of `lhs` for an `rhs` of this layout.
    #[inline(always)]
    pub fn lhs(self) -> Self {
        let format = match self.format {
            Format::GroupedU8 => Format::GroupedI8,
            Format::SummedI8 => Format::U8,
            format => format,
        };
        Self { format, ..self }
    }

    #[inline(always)]
    fn value_words(self) -> usize {
        self.format.count_words(self.values)
    }

    #[inline(always)]
    pub fn block_values(self) -> usize {
        self.format.block_values()
    }

    #[inline(always)]
    pub fn block_count(self) -> usize {
        self.values.div_ceil(self.block_values())
    }

    /// Returns the words of a line in a panel: its data and its headers.
    #[inline(always)]
    pub fn line_words(self) -> usize {
        self.value_words() + self.block_count()
    }

    /// Returns the words of a spaced line, which are never fewer.
    pub fn spaced_line_words(self) -> usize {
        self.block_count() * LINE_SPACING
    }

    #[inline(always)]
    pub fn blocks(self) -> impl Iterator<Item = Block> {
        let total = self.value_words();
        let full = self.format.block_words();
        (0..total.div_ceil(full)).map(move |index| Block {
            index,
            start: index * (full + 1),
            words: full.min(total - index * full),
        })
    }
}

/// One packed input of a matmul. The constructors check that `words` holds every block of every
/// line.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    words: &'a [u32],
    layout: LineLayout,
    lines: usize,
    in_panels: bool,
    /// `layout.line_words()`, which costs two divisions.
    line_words: usize,
}

impl<'a> Packed<'a> {
    pub fn panels(words: &'a [u32], layout: LineLayout, lines: usize) -> Self {
        assert!(lines * layout.line_words() <= words.len());
        assert!(lines.is_multiple_of(LANES));
        Self {
            words,
            layout,
            lines,
            in_panels: true,
            line_words: layout.line_words(),
        }
    }

    pub fn spaced(words: &'a [u32], layout: LineLayout, lines: usize) -> Self {
        assert!(lines * layout.spaced_line_words() <= words.len());
        Self {
            words,
            layout,
            lines,
            in_panels: false,
            line_words: layout.line_words(),
        }
    }

    pub fn layout(self) -> LineLayout {
        self.layout
    }

    pub fn lines(self) -> usize {
        self.lines
    }

    pub fn in_panels(self) -> bool {
        self.in_panels
    }

    /// Where `block` of `line` starts.
    #[inline(always)]
    pub fn address(self, line: usize, block: Block) -> *const u32 {
        let offset = if self.in_panels {
            let lane = line % LANES;
            (line - lane) * self.line_words + block.start * LANES + lane
        } else {
            (block.index * self.lines + line) * LINE_SPACING
        };
        self.words.as_ptr().wrapping_add(offset)
    }
}
