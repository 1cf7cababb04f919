//! Multiplies two packed matrices, tile by tile.

use std::ops::Range;

use super::packed::{Format, LineLayout, Packed};
use super::tile::{TILE_ROWS, Tile, WIDE_PANELS};
use crate::backend::cpu::math::LANES;
use crate::backend::cpu::prefetch::Prefetcher;

/// More prefetches would queue behind each other, and delay the next tile.
const MAX_PREFETCH_LINES_PER_TILE: usize = 16;

/// Computes a tile of 1 to [`TILE_ROWS`] rows, which is [`WIDE_PANELS`] wide or else one panel.
pub type TileFunction = unsafe fn(tile: &Tile, rows: usize, wide: bool);

/// Holding one proves that the processor has its instructions.
#[derive(Clone, Copy)]
pub struct Microkernel {
    name: &'static str,
    format: Format,
    /// The most rows that a wide tile can have.
    wide_rows: usize,
    tile: TileFunction,
}

impl Microkernel {
    /// # Safety
    /// This processor must have the instructions of `tile`, which must access only a tile whose
    /// `rhs` is in `format`.
    pub unsafe fn new(
        name: &'static str,
        format: Format,
        wide_rows: usize,
        tile: TileFunction,
    ) -> Self {
        Self {
            name,
            format,
            wide_rows,
            tile,
        }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Returns the format of `rhs`.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Returns the layout of an `rhs` whose lines have `values` values.
    pub fn layout(self, values: usize) -> LineLayout {
        LineLayout {
            format: self.format,
            values,
        }
    }

    /// Writes `lhs` times `columns` of `rhs` to `result`, whose rows are `result_stride` apart.
    pub fn multiply(
        self,
        lhs: Packed,
        rhs: Packed,
        columns: Range<usize>,
        result: &mut [f32],
        result_stride: usize,
        mut prefetcher: Prefetcher,
    ) {
        let layout = rhs.layout();
        let rows = lhs.lines();
        assert!(layout.format == self.format && lhs.layout() == layout.lhs());
        assert!(rhs.in_panels() && columns.end <= rhs.lines());
        assert!(columns.start.is_multiple_of(LANES) && columns.end.is_multiple_of(LANES));
        assert!((rows - 1) * result_stride + columns.len() <= result.len());

        let may_be_wide = rows.min(TILE_ROWS) <= self.wide_rows;
        let tile_columns = if may_be_wide {
            WIDE_PANELS * LANES
        } else {
            LANES
        };
        let tiles =
            rows.div_ceil(TILE_ROWS) * columns.len().div_ceil(tile_columns) * layout.block_count();
        let prefetch_lines_per_tile = prefetcher
            .lines()
            .div_ceil(tiles)
            .min(MAX_PREFETCH_LINES_PER_TILE);
        let panel_stride = LANES * layout.line_words();
        let mut column = columns.start;
        while column < columns.end {
            let wide = may_be_wide && column + WIDE_PANELS * LANES <= columns.end;
            for (rhs_block, lhs_block) in layout.blocks().zip(lhs.layout().blocks()) {
                let mut row = 0;
                while row < rows {
                    let tile_rows = tile_rows(lhs, row);
                    let result_offset = row * result_stride + column - columns.start;
                    let tile = Tile {
                        lhs: lhs.address(row, lhs_block),
                        lhs_in_panel: lhs.in_panels(),
                        rhs: rhs.address(column, rhs_block),
                        panel_stride,
                        words: rhs_block.words,
                        result: result.as_mut_ptr().wrapping_add(result_offset),
                        result_stride,
                        accumulate: rhs_block.start > 0,
                    };
                    // SAFETY: `self` proves the instructions, each `Packed` holds all its lines,
                    // and the assertions above bound the columns and the result.
                    unsafe { (self.tile)(&tile, tile_rows, wide) };
                    row += tile_rows;
                    prefetcher.prefetch_lines(prefetch_lines_per_tile);
                }
            }
            column += if wide { WIDE_PANELS * LANES } else { LANES };
        }
    }
}

/// Returns the row count of the tile that starts at `row`. A tile stays within a panel, and the
/// last two are balanced to keep enough accumulators in flight.
#[inline(always)]
fn tile_rows(lhs: Packed, row: usize) -> usize {
    let remaining = if lhs.in_panels() {
        LANES - row % LANES
    } else {
        lhs.lines() - row
    };
    if remaining <= TILE_ROWS {
        remaining
    } else {
        remaining.div_ceil(2).min(TILE_ROWS)
    }
}
