// One block's tile of a matmul: on tensor cores for f16, with FMAs for f32.
//
// A line is a row of `lhs` or a column of `rhs`. A source is any type that can `fetch` a chunk into
// shared memory. `k` passes through a pipeline of STAGES stages there, so that copies overlap the
// arithmetic. Each of four warps computes a quarter of the tile.
//
// The host defines TILE_ROWS, TILE_COLS and STAGES. A kernel may use fewer columns, as COLS.
#pragma once
#include "common.cuh"

// A stage holds 128 bytes, one cache line, of each line.
constexpr int TILE_K = 8 * CHUNK;

// The shape of one mma.
constexpr int MMA_ROWS = 16;
constexpr int MMA_COLS = 8;
constexpr int MMA_K = 16;

// A source in global memory. If TRANSPOSED, adjacent addresses belong to adjacent lines.
template <bool IS_TRANSPOSED>
struct Strided {
    static constexpr bool TRANSPOSED = IS_TRANSPOSED;
    const Element* values;
    int stride;
    int first_line;  // The first line of the block's tile.
    int lines;       // In the whole matrix. Lines past it read as zeros.

    DEVICE void fetch(Element* chunk, int line, int k, bool valid) const {
        line += first_line;
        valid = valid && line < lines;
        size_t index = TRANSPOSED ? (size_t)k * stride + line : (size_t)line * stride + k;
        copy_async(chunk, values + (valid ? index : 0), valid);
    }
};

// One pipeline stage of one source in shared memory, in its global memory order.
template <int LINES, bool TRANSPOSED>
struct alignas(16) Stage {
    static constexpr int OUTER = TRANSPOSED ? TILE_K : LINES;
    static constexpr int INNER = TRANSPOSED ? LINES : TILE_K;
    Element values[OUTER][INNER + CHUNK];  // The extra chunk avoids bank conflicts.

    DEVICE const Element& index(int line, int k) const {
        return TRANSPOSED ? values[k][line] : values[line][k];
    }

    template <typename Source>
    DEVICE void fill(const Source& source, int first_k, int end_k) {
        UNROLL
        for (int iteration = 0; iteration < OUTER * INNER / CHUNK / THREADS; iteration++) {
            int index = iteration * THREADS + threadIdx.x;
            int outer = index / (INNER / CHUNK);
            int inner = index % (INNER / CHUNK) * CHUNK;
            int k = first_k + (TRANSPOSED ? outer : inner);
            source.fetch(&values[outer][inner], TRANSPOSED ? inner : outer, k, k < end_k);
        }
    }

    // Loads 16 lines by 16 values of k, in the layout of mma's A operand.
    DEVICE void fragment(u32 (&words)[4], int line, int k) const {
        // Each eight lanes address the rows of one 8 x 8 matrix.
        int lane = threadIdx.x % WARP_SIZE;
        int row = lane % 8;
        line += lane / 8 % 2 * 8;
        k += lane / 16 * 8;
        load_matrices<TRANSPOSED>(words,
                                  TRANSPOSED ? &index(line, k + row) : &index(line + row, k));
    }
};

// The extra columns avoid bank conflicts.
template <int COLS>
using TileResult = float[TILE_ROWS][COLS + MMA_COLS];

// A warp's quarter of the tile, as MMA_TILES_M by MMA_TILES_N mma results.
template <int COLS>
struct WarpTile {
    static constexpr int MMA_TILES_M = TILE_ROWS / 2 / MMA_ROWS;
    static constexpr int MMA_TILES_N = COLS / 2 / MMA_COLS;

    int warp = threadIdx.x / WARP_SIZE;
    int lane = threadIdx.x % WARP_SIZE;
    int first_row = warp / 2 * (TILE_ROWS / 2);
    int first_col = warp % 2 * (COLS / 2);
    // In each mma result, a lane has two columns of this row and of the row eight below.
    int lane_row = first_row + lane / 4;
    int lane_col = first_col + lane % 4 * 2;

    typedef float Accumulators[MMA_TILES_M][MMA_TILES_N][4];

#if HALF
    template <typename Lhs, typename Rhs>
    DEVICE void accumulate(Accumulators& sums, const Lhs& lhs, const Rhs& rhs) const {
        UNROLL
        for (int k = 0; k < TILE_K; k += MMA_K) {
            u32 a[MMA_TILES_M][4];
            UNROLL
            for (int m = 0; m < MMA_TILES_M; m++) {
                lhs.fragment(a[m], first_row + MMA_ROWS * m, k);
            }
            UNROLL
            for (int n = 0; n < MMA_TILES_N; n += 2) {
                u32 b[4];  // The B operands of two mmas.
                rhs.fragment(b, first_col + MMA_COLS * n, k);
                UNROLL
                for (int m = 0; m < MMA_TILES_M; m++) {
                    mma(sums[m][n], a[m], b[0], b[2]);
                    mma(sums[m][n + 1], a[m], b[1], b[3]);
                }
            }
        }
    }
#else
    template <typename Lhs, typename Rhs>
    DEVICE void accumulate(Accumulators& sums, const Lhs& lhs, const Rhs& rhs) const {
        UNROLL_BY(4)
        for (int k = 0; k < TILE_K; k++) {
            UNROLL
            for (int m = 0; m < MMA_TILES_M; m++) {
                UNROLL
                for (int n = 0; n < MMA_TILES_N; n++) {
                    UNROLL
                    for (int index = 0; index < 4; index++) {
                        int row = lane_row + MMA_ROWS * m + index / 2 * 8;
                        int col = lane_col + MMA_COLS * n + index % 2;
                        sums[m][n][index] += lhs.index(row, k) * rhs.index(col, k);
                    }
                }
            }
        }
    }
#endif

    DEVICE void store(TileResult<COLS>& result, const Accumulators& sums) const {
        UNROLL
        for (int m = 0; m < MMA_TILES_M; m++) {
            UNROLL
            for (int n = 0; n < MMA_TILES_N; n++) {
                UNROLL
                for (int half = 0; half < 2; half++) {
                    int row = lane_row + MMA_ROWS * m + 8 * half;
                    int col = lane_col + MMA_COLS * n;
                    const float* pair = &sums[m][n][2 * half];
                    *(float2*)&result[row][col] = make_float2(pair[0], pair[1]);
                }
            }
        }
    }
};

// Multiplies over `begin <= k < end`. The result is in shared memory, visible to every thread.
template <int COLS, typename Lhs, typename Rhs>
DEVICE const TileResult<COLS>& multiply_tile(const Lhs& lhs, const Rhs& rhs, int begin, int end) {
    union Shared {
        struct {
            Stage<TILE_ROWS, Lhs::TRANSPOSED> lhs;
            Stage<COLS, Rhs::TRANSPOSED> rhs;
        } stages[STAGES];
        TileResult<COLS> result;
    };
    Shared& shared = shared_as<Shared>();
    const WarpTile<COLS> warp_tile;
    typename WarpTile<COLS>::Accumulators sums = {};
    int iterations = (end - begin + TILE_K - 1) / TILE_K;
    // Past the last iteration it commits empty groups, which keeps the count for `wait_copies`.
    auto start_iteration = [&](int iteration) {
        if (iteration < iterations) {
            shared.stages[iteration % STAGES].lhs.fill(lhs, begin + iteration * TILE_K, end);
            shared.stages[iteration % STAGES].rhs.fill(rhs, begin + iteration * TILE_K, end);
        }
        commit_copies();
    };

    for (int iteration = 0; iteration < STAGES - 1; iteration++) {
        start_iteration(iteration);
    }
    for (int iteration = 0; iteration < iterations; iteration++) {
        wait_copies<STAGES - 2>();
        // A warp would read this iteration's stage before other warps' copies have completed, or
        // refill the previous stage while they still read it.
        __syncthreads();
        start_iteration(iteration + STAGES - 1);
        const auto& stage = shared.stages[iteration % STAGES];
        warp_tile.accumulate(sums, stage.lhs, stage.rhs);
    }
    // The result would overwrite stages that slower warps still read.
    __syncthreads();
    warp_tile.store(shared.result, sums);
    // The caller would read sums that another warp has not stored.
    __syncthreads();
    return shared.result;
}
