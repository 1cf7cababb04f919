//! Copies matrices into the layouts of [`super::packed`].

use super::packed::{BLOCK_WORDS, LINE_SPACING, LineLayout, Packed};
use super::quantize::{quantize_block, quantize_panel_block};
use crate::backend::cpu::arena::SharedRows;
use crate::backend::cpu::math::{Element, LANES, vectorized};

/// Packs `count` spaced lines, whose values `line` gives.
pub fn pack_lines<'a, 'v, E: Element>(
    layout: LineLayout,
    count: usize,
    line: impl Fn(usize) -> &'v [E],
    words: &'a mut [u32],
) -> Packed<'a> {
    vectorized!(|simd| for index in 0..count {
        for (block, values) in line(index).chunks(layout.block_values()).enumerate() {
            let start = (block * count + index) * LINE_SPACING;
            quantize_block(
                simd,
                layout.format,
                values,
                &mut words[start..][..LINE_SPACING],
            );
        }
    });
    Packed::spaced(words, layout, count)
}

/// Fills `words` with panels whose lines are the rows of `source`, from `first_row` on.
///
/// # Safety
/// Nothing may write to `source` meanwhile.
pub unsafe fn pack_rows_as_panels<E: Element>(
    layout: LineLayout,
    source: SharedRows<E>,
    first_row: usize,
    words: &mut [u32],
) {
    // One block of each line of a panel, before they are interleaved: [line][word].
    let mut blocks = [[0u32; LINE_SPACING]; LANES];
    let panels = words.chunks_exact_mut(LANES * layout.line_words());
    vectorized!(|simd| for (index, panel) in panels.enumerate() {
        let panel_blocks = panel.chunks_mut(LANES * (layout.format.block_words() + 1));
        for (block, interleaved) in panel_blocks.enumerate() {
            for (lane, packed) in blocks.iter_mut().enumerate() {
                // SAFETY: by the contract.
                let line = unsafe { source.row(first_row + index * LANES + lane) };
                let rest = &line[block * layout.block_values()..];
                let values = &rest[..rest.len().min(layout.block_values())];
                quantize_block(simd, layout.format, values, packed);
            }
            let interleaved = interleaved.as_chunks_mut::<LANES>().0; // [word][line]
            // The `take` shows the compiler that `word` is in bounds.
            for (word, lanes) in interleaved.iter_mut().enumerate().take(LINE_SPACING) {
                *lanes = std::array::from_fn(|lane| blocks[lane][word]);
            }
        }
    });
}

/// Fills `words` with panels whose lines are the columns of `source`, from `first_row` down.
///
/// # Safety
/// Nothing may write to `source` meanwhile.
pub unsafe fn pack_columns_as_panels<E: Element>(
    layout: LineLayout,
    source: SharedRows<E>,
    first_row: usize,
    words: &mut [u32],
) {
    /// The hardware prefetcher does not cross rows.
    const PREFETCH_ROWS: usize = 16;
    /// Panels per pass over the rows, so that each pass reads whole cache lines.
    const GROUP: usize = 4;
    /// A block's values, plus padding that keeps the copies in different cache sets.
    const COPY_ROWS: usize = 2 * BLOCK_WORDS + 4;

    let panel_words = LANES * layout.line_words();
    let block_values = layout.block_values();
    // Rows far apart evict each other, so they are read once, into this: [panel][row][line].
    let mut copies = [[[E::zeroed(); LANES]; COPY_ROWS]; GROUP];
    let groups = words.chunks_mut(GROUP * panel_words);
    vectorized!(|simd| for (group, panels) in groups.enumerate() {
        let first_column = group * GROUP * LANES;
        let lines = panels.len() / layout.line_words();
        let source = source.columns(first_column..first_column + lines);
        for block in layout.blocks() {
            let first = first_row + block.index * block_values;
            let count = block_values.min(layout.values - block.index * block_values);
            for row in 0..count {
                source.prefetch(first + row + PREFETCH_ROWS);
                // SAFETY: by the contract.
                let values = unsafe { source.row(first + row) };
                for (copy, values) in copies.iter_mut().zip(values.as_chunks().0) {
                    copy[row] = *values;
                }
            }
            for (copy, panel) in copies.iter_mut().zip(panels.chunks_exact_mut(panel_words)) {
                let rows = &mut copy[..count.next_multiple_of(layout.format.values_per_word())];
                // Zeros complete the last word.
                rows[count..].fill([E::zeroed(); LANES]);
                let packed = &mut panel.as_chunks_mut().0[block.start..=block.start + block.words];
                quantize_panel_block(simd, layout.format, rows, packed);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::super::instruction_sets::list_microkernels;
    use super::super::microkernel::Microkernel;
    use super::super::packed::Format;
    use super::*;
    use crate::backend::cpu::prefetch::Prefetcher;
    use crate::random;

    /// More than one block, the last of them short.
    const VALUES: usize = 304;
    /// A wide tile and a narrow one.
    const COLUMNS: usize = 5 * LANES;

    fn assert_matmul_is_close(microkernel: Microkernel, rows: usize, value: fn(usize) -> f32) {
        let layout = LineLayout {
            format: microkernel.format(),
            values: VALUES,
        };
        let lhs: Vec<f32> = (0..rows * VALUES).map(value).collect();
        let mut rhs: Vec<f32> = (lhs.len()..).take(COLUMNS * VALUES).map(value).collect();
        let lhs_line = |row: usize| &lhs[row * VALUES..][..VALUES];

        let mut lhs_words = vec![0; rows * layout.lhs().spaced_line_words()];
        let packed_lhs = pack_lines(layout.lhs(), rows, lhs_line, &mut lhs_words);
        let mut rhs_words = vec![0; COLUMNS * layout.line_words()];
        // SAFETY: the grid borrows `rhs`, so nothing writes to it.
        unsafe {
            pack_rows_as_panels(
                layout,
                SharedRows::from_slice(&mut rhs, VALUES),
                0,
                &mut rhs_words,
            )
        };
        let packed_rhs = Packed::panels(&rhs_words, layout, COLUMNS);
        let mut sums = vec![0.0; rows * COLUMNS];
        microkernel.multiply(
            packed_lhs,
            packed_rhs,
            0..COLUMNS,
            &mut sums,
            COLUMNS,
            Prefetcher::default(),
        );

        // The grouped format scales the sum of a pair to 127, so its step on values in ±1 is 2 / 127.
        // Over `VALUES` products that gives a standard deviation of 0.064, and this is four of them.
        let is_grouped = microkernel.format() == Format::GroupedU8;
        let tolerance = if is_grouped { 0.26 } else { 0.1 };
        // It also rounds equal values from 44.75 to 45, which adds 1.12% to their product.
        let relative_tolerance = if is_grouped { 1.2e-2 } else { 4e-3 };
        for (index, sum) in sums.into_iter().enumerate() {
            let column = &rhs[index % COLUMNS * VALUES..][..VALUES];
            let pairs = lhs_line(index / COLUMNS).iter().zip(column);
            let exact: f32 = pairs.map(|(lhs, rhs)| lhs * rhs).sum();
            let is_close = (sum - exact).abs() < tolerance + relative_tolerance * exact.abs();
            assert!(is_close, "{}: {sum} for {exact}", microkernel.name());
        }
    }

    #[test]
    fn panel_and_spaced_layouts_give_the_same_matmul() {
        for microkernel in list_microkernels() {
            let layout = microkernel.layout(VALUES);
            let value =
                |index: usize| random::to_unit_interval(random::hash_index(2, index as u32)) - 0.3;
            let mut columns = Vec::from_iter((0..VALUES * LANES).map(value));
            let rows = Vec::from_iter(
                (0..VALUES * LANES).map(|index| columns[index % VALUES * LANES + index / VALUES]),
            );
            let source = SharedRows::from_slice(&mut columns, LANES);
            let [rhs_words, panel_words] = [layout, layout.lhs()].map(|layout| {
                let mut words = vec![0; LANES * layout.line_words()];
                // SAFETY: `source` borrows `columns`, so nothing writes to it.
                unsafe { pack_columns_as_panels(layout, source, 0, &mut words) };
                words
            });
            let mut spaced_words = vec![0; LANES * layout.spaced_line_words()];
            let line = |row: usize| &rows[row * VALUES..][..VALUES];
            let spaced = pack_lines(layout.lhs(), LANES, line, &mut spaced_words);
            let [expected, actual] = [spaced, Packed::panels(&panel_words, layout.lhs(), LANES)]
                .map(|lhs| {
                    let mut sums = [0.0; LANES * LANES];
                    let rhs = Packed::panels(&rhs_words, layout, LANES);
                    microkernel.multiply(
                        lhs,
                        rhs,
                        0..LANES,
                        &mut sums,
                        LANES,
                        Prefetcher::default(),
                    );
                    sums
                });
            for (expected, actual) in expected.into_iter().zip(actual) {
                assert!(
                    (expected - actual).abs() < 0.02,
                    "{}: {actual} for {expected}",
                    microkernel.name()
                );
            }
        }
    }

    #[test]
    fn int8_matmuls_are_close_and_do_not_overflow() {
        let noise = |index: usize| {
            2.0 * random::to_unit_interval(random::hash_index(1, index as u32)) - 1.0
        };
        let all = list_microkernels().into_iter();
        for microkernel in all.filter(|microkernel| microkernel.format().is_int8()) {
            assert_matmul_is_close(microkernel, 1, noise);
            assert_matmul_is_close(microkernel, 7, noise);
            // Equal values make the largest sums that the integers must hold.
            assert_matmul_is_close(microkernel, 2, |_| 3.0);
            assert_matmul_is_close(microkernel, 2, |_| -3.0);
        }
    }
}
