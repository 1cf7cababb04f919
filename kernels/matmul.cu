// result = scale * lhs * rhs + addend_scale * addend, one tile per block.
//
// Split-K divides `k` over blockIdx.y, and a second launch adds the partials in a fixed order. In
// `sum_rows`, `lhs` is the one-hot encoding of tokens, which sums the rows of `rhs` by token.
//
// The host defines what tile.cuh needs.
#include "tile.cuh"

struct Arguments {
    const void* lhs;     // [rows][k] elements or, in `sum_rows`, [k] tokens
    const Element* rhs;  // [k][cols]
    void* result;        // [rows][result_stride]
    const void* addend;  // Laid out like `result`, or null.
    float* partials;     // [splits][rows][cols]
    int rows;
    int cols;
    int k;
    int lhs_stride;
    int rhs_stride;
    int result_stride;
    int splits;
    int result_is_f32;  // Otherwise `result` has the compute dtype.
    float scale;
    float addend_scale;
};

// A tile source that holds 1 at (`tokens[k]`, k). With null `tokens`, every token is 0.
struct OneHot {
    static constexpr bool TRANSPOSED = true;
    const u32* tokens;
    int first_line;

    DEVICE void fetch(Element* values, int line, int k, bool valid) const {
        int hot_index = -1;
        if (valid) {
            int token = tokens ? int(tokens[k] & ~RESET) : 0;
            hot_index = token - first_line - line;
        }
        Chunk chunk;
        UNROLL
        for (int offset = 0; offset < CHUNK / 2; offset++) {
            chunk.pairs[offset] =
                pack_pair(make_float2(hot_index == 2 * offset, hot_index == 2 * offset + 1));
        }
        *(Chunk*)values = chunk;
    }
};

// Four adjacent elements.
struct alignas(2 * sizeof(Pair)) ElementQuad {
    Pair low;
    Pair high;
};

// Scales four adjacent sums, adds the addend and stores them.
DEVICE void apply_epilogue(const Arguments& args, int row, int col, float4 sums) {
    size_t offset = (size_t)row * args.result_stride + col;
    float2 low = args.scale * make_float2(sums.x, sums.y);
    float2 high = args.scale * make_float2(sums.z, sums.w);
    if (args.result_is_f32) {
        float4 addend = make_float4(0, 0, 0, 0);
        if (args.addend) addend = *(const float4*)((const float*)args.addend + offset);
        low = low + args.addend_scale * make_float2(addend.x, addend.y);
        high = high + args.addend_scale * make_float2(addend.z, addend.w);
        *(float4*)((float*)args.result + offset) = make_float4(low.x, low.y, high.x, high.y);
    } else {
        ElementQuad addend = args.addend
                                 ? *(const ElementQuad*)((const Element*)args.addend + offset)
                                 : ElementQuad{};
        ElementQuad result;
        result.low = pack_pair(low + args.addend_scale * unpack_pair(addend.low));
        result.high = pack_pair(high + args.addend_scale * unpack_pair(addend.high));
        *(ElementQuad*)((Element*)args.result + offset) = result;
    }
}

// `create_lhs` returns the source of `lhs` for the tile that starts at a given row.
template <bool RHS_TRANSPOSED, typename CreateLhs>
DEVICE void compute_tile(const Arguments& args, CreateLhs create_lhs) {
    int col_tiles = (args.cols + TILE_COLS - 1) / TILE_COLS;
    int first_row = blockIdx.x / col_tiles * TILE_ROWS;
    int first_col = blockIdx.x % col_tiles * TILE_COLS;
    // Each split's range of `k` is a whole number of stages.
    int k_per_split = (args.k + args.splits * TILE_K - 1) / (args.splits * TILE_K) * TILE_K;
    auto lhs = create_lhs(first_row);
    Strided<RHS_TRANSPOSED> rhs{args.rhs, args.rhs_stride, first_col, args.cols};
    int begin = blockIdx.y * k_per_split;
    int end = min(begin + k_per_split, args.k);
    const auto& tile = multiply_tile<TILE_COLS>(lhs, rhs, begin, end);

    UNROLL_BY(4)
    for (int index = 4 * threadIdx.x; index < TILE_ROWS * TILE_COLS; index += 4 * THREADS) {
        int row = first_row + index / TILE_COLS;
        int col = first_col + index % TILE_COLS;
        if (row >= args.rows || col >= args.cols) continue;
        float4 sums = *(const float4*)&tile[index / TILE_COLS][index % TILE_COLS];
        if (args.splits == 1) {
            apply_epilogue(args, row, col, sums);
        } else {
            *(float4*)(args.partials + ((size_t)blockIdx.y * args.rows + row) * args.cols + col) =
                sums;
        }
    }
}

template <bool LHS_TRANSPOSED, bool RHS_TRANSPOSED>
DEVICE void matmul(const Arguments& args) {
    compute_tile<RHS_TRANSPOSED>(args, [&](int first_row) {
        return Strided<LHS_TRANSPOSED>{(const Element*)args.lhs, args.lhs_stride, first_row,
                                       args.rows};
    });
}

// The suffix says whether `lhs` and `rhs` are transposed, as in BLAS.
KERNEL(matmul_nn) {
    matmul<false, true>(args);
}

KERNEL(matmul_nt) {
    matmul<false, false>(args);
}

KERNEL(matmul_tn) {
    matmul<true, true>(args);
}

KERNEL(matmul_tt) {
    matmul<true, false>(args);
}

KERNEL(sum_rows) {
    compute_tile<true>(args,
                       [&](int first_row) { return OneHot{(const u32*)args.lhs, first_row}; });
}

// Adds the partials of a split-K matmul, four values per thread.
KERNEL(matmul_split_k_reduce) {
    size_t offset = 4 * global_thread_index();
    size_t len = (size_t)args.rows * args.cols;
    if (offset >= len) return;

    float4 sums = make_float4(0, 0, 0, 0);
    UNROLL_BY(8)
    for (int split = 0; split < args.splits; split++) {
        float4 partial = *(const float4*)(args.partials + split * len + offset);
        sums = make_float4(sums.x + partial.x, sums.y + partial.y, sums.z + partial.z,
                           sums.w + partial.w);
    }
    apply_epilogue(args, offset / args.cols, offset % args.cols, sums);
}
