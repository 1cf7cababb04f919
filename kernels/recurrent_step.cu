// The kernels that compute one time step per launch, for any shape.
//
// In a `_step` kernel, each block computes its own tile of the recurrent matmul. A `_cells` kernel
// reads the whole matmul result from the start of the scratch, where cuBLASLt wrote it.
//
// The host defines BACKWARD_COLS, the columns of a backward tile, and what tile.cuh needs.
#include "recurrent.cuh"
#include "tile.cuh"

// The coordinates of two adjacent units of one sequence, in the layer and in the block's tile.
struct ThreadCoords {
    int row;
    int unit;
    int tile_row;
    int tile_unit;
};

// Calls `body` for each of this thread's pairs in a tile of TILE_ROWS rows and UNITS units.
template <int UNITS, typename Body>
DEVICE void for_pairs_of_tile(const Arguments& args, Body body) {
    for (int index = 2 * threadIdx.x; index < TILE_ROWS * UNITS; index += 2 * THREADS) {
        int row = blockIdx.x * TILE_ROWS + index / UNITS;
        int unit = blockIdx.y * UNITS + index % UNITS;
        if (row < args.batch_size && unit < args.hidden)
            body(ThreadCoords{row, unit, index / UNITS, index % UNITS});
    }
}

// Calls `body` for this thread's pair, in a launch with one thread per pair of the layer.
template <typename Body>
DEVICE void for_thread_pair(const Arguments& args, Body body) {
    size_t offset = 2 * global_thread_index();
    if (offset >= (size_t)args.batch_size * args.hidden) return;
    body(ThreadCoords{int(offset / args.hidden), int(offset % args.hidden), 0, 0});
}

// The forward pass. One launch of `recurrent_start` precedes its steps.

// A tile's columns are the gates of this many units. Every width is a multiple of 32.
constexpr int FORWARD_UNITS = TILE_COLS / SLOTS;
static_assert(FORWARD_UNITS % 2 == 0 && 32 % FORWARD_UNITS == 0,
              "the cell's slots do not divide this tile");

// Stores the state as the input of `step` or, after the last step, as the final state.
DEVICE void carry(const Arguments& args, int step, ThreadCoords coords, float2 hidden,
                  float2 cell_state) {
    if (step < args.seq_len) {
        size_t position = args.position(step, coords.row);
        u32 token = args.tokens[position];
        hidden = zero_if_reset(token, hidden);
        cell_state = zero_if_reset(token, cell_state);
        store_step_input(args, position, coords.unit, hidden, cell_state);
    } else {
        args.hidden_state_at(coords.row, coords.unit) = hidden;
    }
    args.cell_state_at(coords.row, coords.unit) = cell_state;
}

KERNEL(recurrent_start) {
    for_thread_pair(args, [&](ThreadCoords coords) {
        carry(args, 0, coords, args.hidden_state_at(coords.row, coords.unit),
              args.cell_state_at(coords.row, coords.unit));
    });
}

// `load_hidden_matmul` returns the pair's recurrent matmul result for a gate.
template <typename LoadMatmul>
DEVICE void step_forward(const Arguments& args, ThreadCoords coords,
                         LoadMatmul load_hidden_matmul) {
    size_t position = args.position(args.step, coords.row);
    Slots slots;
    slots.load_bias(args, coords.unit);
    UNROLL
    for (int gate = 0; gate < GATES; gate++) {
        slots.add(gate, load_pair(args.slot(position, gate, coords.unit)));
        slots.add(FIRST_HIDDEN_SLOT + gate, load_hidden_matmul(gate));
    }
    float2 cell_state = args.cell_state_at(coords.row, coords.unit);
    float2 hidden = slots.forward(cell_state);
    carry(args, args.step + 1, coords, hidden, cell_state);
    slots.store(args, position, coords.unit);
    store_pair(args.output + position * args.hidden + coords.unit, hidden);
}

// A tile source whose lines are the weight rows of the block's units, gate by gate.
struct GateWeights {
    static constexpr bool TRANSPOSED = false;
    const Element* weights;
    int hidden;

    DEVICE void fetch(Element* chunk, int line, int k, bool valid) const {
        valid = valid && line < GATES * FORWARD_UNITS;
        int unit = blockIdx.y * FORWARD_UNITS + line % FORWARD_UNITS;
        size_t row = line / FORWARD_UNITS * hidden + unit;
        copy_async(chunk, weights + (valid ? row * hidden + k : 0), valid);
    }
};

KERNEL(recurrent_forward_step) {
    const Element* prev_hidden = args.prev_hidden + args.position(args.step, 0) * args.hidden;
    Strided<false> lhs{prev_hidden, args.hidden, int(blockIdx.x) * TILE_ROWS, args.batch_size};
    GateWeights weights{args.weights, args.hidden};
    const auto& tile = multiply_tile<TILE_COLS>(lhs, weights, 0, args.hidden);
    for_pairs_of_tile<FORWARD_UNITS>(args, [&](ThreadCoords coords) {
        step_forward(args, coords, [&](int gate) {
            return *(const float2*)&tile[coords.tile_row][gate * FORWARD_UNITS + coords.tile_unit];
        });
    });
}

KERNEL(recurrent_forward_cells) {
    const Element* matmul_result = (const Element*)args.scratch;  // [batch_size][GATES][hidden]
    for_thread_pair(args, [&](ThreadCoords coords) {
        step_forward(args, coords, [&](int gate) {
            return load_pair(matmul_result + ((size_t)coords.row * GATES + gate) * args.hidden +
                             coords.unit);
        });
    });
}

// The backward pass, from the last step to the first. The scratch has two [batch_size][hidden]
// arrays of floats: the cuBLASLt result, and the cell state's gradient, carried between launches.

// `load_d_hidden` returns the pair's part of the next step's gate gradients times the weights.
template <typename LoadMatmul>
DEVICE void step_backward(const Arguments& args, ThreadCoords coords, LoadMatmul load_d_hidden) {
    size_t position = args.position(args.step, coords.row);
    size_t offset = (size_t)coords.row * args.hidden + coords.unit;
    float2& carried_d_cell_state =
        *(float2*)(args.scratch + (size_t)args.batch_size * args.hidden + offset);
    SavedActivations saved;
    saved.load(args, position, coords.unit);

    float2 d_hidden = zero_pair();
    float2 d_cell_state = zero_pair();
    if (args.step + 1 < args.seq_len) {
        u32 next_token = args.tokens[position + args.batch_size];
        d_hidden = zero_if_reset(next_token, load_d_hidden());
        d_cell_state = zero_if_reset(next_token, carried_d_cell_state);
    }
    Slots d_slots = saved.backward(d_hidden, d_cell_state);
    d_slots.store(args, position, coords.unit);
    carried_d_cell_state = d_cell_state;
}

KERNEL(recurrent_backward_step) {
    const Element* next_d_slots = args.slot(args.position(args.step + 1, 0), FIRST_HIDDEN_SLOT, 0);
    Strided<false> d_slots{next_d_slots, SLOTS * args.hidden, int(blockIdx.x) * TILE_ROWS,
                           args.batch_size};
    Strided<true> weights{args.weights, args.hidden, int(blockIdx.y) * BACKWARD_COLS, args.hidden};
    int k = args.step + 1 < args.seq_len ? GATES * args.hidden : 0;
    const auto& tile = multiply_tile<BACKWARD_COLS>(d_slots, weights, 0, k);
    for_pairs_of_tile<BACKWARD_COLS>(args, [&](ThreadCoords coords) {
        step_backward(args, coords,
                      [&] { return *(const float2*)&tile[coords.tile_row][coords.tile_unit]; });
    });
}

KERNEL(recurrent_backward_cells) {
    const Element* matmul_result = (const Element*)args.scratch;  // [batch_size][hidden]
    for_thread_pair(args, [&](ThreadCoords coords) {
        size_t offset = (size_t)coords.row * args.hidden + coords.unit;
        step_backward(args, coords, [&] { return load_pair(matmul_result + offset); });
    });
}
