//! The tile sizes of the kernels that are built on `tile.cuh`.

use super::attributes::{AMPERE, CHUNK_BYTES, DeviceAttributes, WARP_SIZE};
use super::kernel::{Grid, Kernel};

/// A warp for each quarter of the tile.
const THREADS: usize = 4 * WARP_SIZE;
/// The bytes of each line in one pipeline stage.
const STAGE_K_BYTES: usize = 8 * CHUNK_BYTES;
/// The extra columns of `TileResult`.
const RESULT_PADDING: usize = 8;

/// The part of a result that one block computes.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub rows: usize,
    pub cols: usize,
}

impl Tile {
    pub const LARGE: Self = Self {
        rows: 128,
        cols: 64,
    };
    pub const MEDIUM: Self = Self { rows: 64, cols: 64 };
    pub const FLAT: Self = Self { rows: 32, cols: 64 };
    pub const SMALL: Self = Self { rows: 32, cols: 32 };

    /// Largest first.
    pub const LARGER_TILES: &[Self] = &[Self::LARGE, Self::MEDIUM];

    /// Returns the first of `larger` that gives at least three quarters of the multiprocessors a
    /// block and whose rows are not mostly padding.
    pub fn choose(
        attributes: &DeviceAttributes,
        larger: &[Self],
        rows: usize,
        cols: usize,
        splits: usize,
    ) -> Option<Self> {
        larger.iter().copied().find(|tile| {
            let blocks = tile.count(rows, cols) * splits;
            2 * rows > tile.rows && 4 * blocks >= 3 * attributes.multiprocessors
        })
    }

    /// Returns the grid that covers a result, with its rows along `x`.
    pub fn grid(self, rows: usize, cols: usize) -> Grid {
        Grid {
            x: rows.div_ceil(self.rows),
            y: cols.div_ceil(self.cols),
        }
    }

    pub fn count(self, rows: usize, cols: usize) -> usize {
        let grid = self.grid(rows, cols);
        grid.x * grid.y
    }

    fn stages(self, attributes: &DeviceAttributes) -> usize {
        if attributes.arch < AMPERE {
            // Turing's copies are synchronous, so a deeper pipeline gains nothing.
            2
        } else if self.rows < Self::MEDIUM.rows {
            // A small stage is multiplied quickly, so more must be in flight.
            5
        } else {
            3
        }
    }

    pub fn shared_bytes(self, attributes: &DeviceAttributes) -> usize {
        let stages = self.stages(attributes);
        let ring_bytes =
            stages * (stage_bytes(attributes, self.rows) + stage_bytes(attributes, self.cols));
        // The result reuses the pipeline's memory.
        let result_bytes = self.rows * (self.cols + RESULT_PADDING) * size_of::<f32>();
        ring_bytes.max(result_bytes)
    }

    pub fn kernel(
        self,
        attributes: &DeviceAttributes,
        file: &'static str,
        entry: &'static str,
    ) -> Kernel {
        Kernel::new(attributes, file, entry, THREADS)
            .with_mma_target(attributes)
            .with_shared_bytes(self.shared_bytes(attributes))
            .define("TILE_ROWS", self.rows)
            .define("TILE_COLS", self.cols)
            .define("STAGES", self.stages(attributes))
    }
}

/// Returns the size of one source's `Stage`, whether or not it is transposed.
fn stage_bytes(attributes: &DeviceAttributes, lines: usize) -> usize {
    let k = STAGE_K_BYTES / attributes.compute_dtype.bytes();
    let plain = lines * (STAGE_K_BYTES + CHUNK_BYTES);
    let transposed = k * (lines * attributes.compute_dtype.bytes() + CHUNK_BYTES);
    plain.max(transposed)
}
