// Shared by the three shaders of the table's update: clear, scatter and update.
//
// The list of a frequent character holds a tenth of the batch, and traversing it would cost a
// memory latency per entry. Instead, each entry adds its gradient to the list's sum atomically.
// Integer sums do not depend on the order.
//
// args.has_sum_per_row    whether `sums` is indexed by table row, or else by the list's head entry
//
// entry_rows    [entry_count] scalar
// list_heads    [table_rows] scalar
// sums          [sum index][EMBED_SIZE], i32

const EMBED_VEC4S = EMBED_SIZE / 4u;
const NO_SUM = 0xffffffffu;

// Returns the row of `sums` for the list that contains `entry`, or NO_SUM if it is in no list.
fn get_sum_index(entry: u32) -> u32 {
    let table_row = entry_rows[entry];
    // The list of NULL_NODE is always empty.
    let head = list_heads[table_row];
    if head == 0u {
        return NO_SUM;
    }
    return select(head - 1u, table_row, args.has_sum_per_row != 0u);
}
