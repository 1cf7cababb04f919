// Loads and stores the slots of a thread's hidden units. A slot that the cell lacks is never
// accessed.
//
// gate_buffer    [seq_len][batch_size][SLOTS][HIDDEN_SIZE]

fn get_slot_index(position: u32, slot: u32, element: u32) -> u32 {
    return (position * SLOTS + slot) * HIDDEN_ELEMENTS + element;
}

// In this function and those below, `index` is the index of slot 0.
fn load_slot(index: u32, slot: u32) -> Units {
    if slot >= SLOTS {
        return ZERO_UNITS;
    }
    return Units(gate_buffer[index + slot * HIDDEN_ELEMENTS]);
}

fn store_slot(index: u32, slot: u32, value: Units) {
    if slot < SLOTS {
        gate_buffer[index + slot * HIDDEN_ELEMENTS] = gate_buffer_t(value);
    }
}

fn load_slots(index: u32) -> Slots {
    return Slots(
        load_slot(index, 0u),
        load_slot(index, 1u),
        load_slot(index, 2u),
        load_slot(index, 3u),
    );
}

fn store_slots(index: u32, values: Slots) {
    store_slot(index, 0u, values[0]);
    store_slot(index, 1u, values[1]);
    store_slot(index, 2u, values[2]);
    store_slot(index, 3u, values[3]);
}
