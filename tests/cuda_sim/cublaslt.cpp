// A simulator of the part of cuBLASLt that charrnn calls, written from NVIDIA's documentation. It
// rejects the arguments that the documentation rules out.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "settings.h"
#include "stream.h"

// The values of these constants are those of cublasLt.h and the headers that it includes.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 7,
    EXECUTION_FAILED = 13,
    NOT_SUPPORTED = 15
};

constexpr int CUDA_R_32F = 0;
constexpr int CUDA_R_16F = 2;
constexpr int COMPUTE_32F = 68;
constexpr int DESC_TRANSA = 3;
constexpr int DESC_TRANSB = 4;
constexpr int PREF_MAX_WORKSPACE_BYTES = 1;
constexpr int PREF_REDUCTION_SCHEME_MASK = 3;
constexpr int PREF_MIN_ALIGNMENT_A_BYTES = 5;
constexpr int PREF_MIN_ALIGNMENT_D_BYTES = 8;

// The alignment of the workspace, and that of each matrix unless a preference lowers it.
constexpr uint32_t DEFAULT_ALIGNMENT = 256;

struct Handle {};

struct MatmulDescriptor {
    int32_t transposes_a = 0;
    int32_t transposes_b = 0;
};

// A column-major matrix.
struct Layout {
    int dtype;
    uint64_t row_count;
    uint64_t column_count;
    int64_t leading_dimension;

    float load(const void* data, size_t row, size_t column) const {
        size_t index = column * leading_dimension + row;
        return dtype == CUDA_R_32F ? ((const float*)data)[index] : ((const _Float16*)data)[index];
    }

    void store(void* data, size_t row, size_t column, float value) const {
        size_t index = column * leading_dimension + row;
        if (dtype == CUDA_R_32F) {
            ((float*)data)[index] = value;
        } else {
            ((_Float16*)data)[index] = value;
        }
    }

    // Returns the matrix, or its transpose, as dense column-major floats.
    std::vector<float> load_dense(const void* data, bool transpose) const {
        std::vector<float> values(row_count * column_count);
        for (size_t column = 0; column < column_count; column++) {
            for (size_t row = 0; row < row_count; row++) {
                size_t index = transpose ? row * column_count + column : column * row_count + row;
                values[index] = load(data, row, column);
            }
        }
        return values;
    }
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reduction_schemes = 0;
    // Of A, B, C and D.
    uint32_t alignments[4] = {DEFAULT_ALIGNMENT, DEFAULT_ALIGNMENT, DEFAULT_ALIGNMENT,
                              DEFAULT_ALIGNMENT};
};

// The simulated algorithm depends on everything that its preference promised.
struct HeuristicResult {
    union {
        Preference algorithm;
        uint64_t opaque[8];
    };
    size_t workspace_bytes;
    int status;
    float wave_count;
    int reserved[4];
};

template <typename T>
static Status set_attribute(T& attribute, const void* value, size_t byte_count) {
    if (byte_count != sizeof attribute) return INVALID_VALUE;
    memcpy(&attribute, value, byte_count);
    return SUCCESS;
}

static Status validate_matmul(const MatmulDescriptor& descriptor, const Layout& a, const Layout& b,
                              const Layout& c, const Layout& d) {
    size_t m = descriptor.transposes_a ? a.column_count : a.row_count;
    size_t a_k = descriptor.transposes_a ? a.row_count : a.column_count;
    size_t b_k = descriptor.transposes_b ? b.column_count : b.row_count;
    size_t n = descriptor.transposes_b ? b.row_count : b.column_count;
    if (a_k != b_k) return INVALID_VALUE;
    for (const Layout& layout : {c, d}) {
        if (layout.row_count != m || layout.column_count != n) return INVALID_VALUE;
    }
    for (const Layout& layout : {a, b, c, d}) {
        if (layout.leading_dimension < int64_t(layout.row_count)) return INVALID_VALUE;
    }
    // With f32 accumulation, f16 inputs give f16 or f32, and f32 inputs give only f32.
    bool is_supported = a.dtype == b.dtype && c.dtype == d.dtype &&
                        (a.dtype == CUDA_R_16F || d.dtype == CUDA_R_32F);
    return is_supported ? SUCCESS : NOT_SUPPORTED;
}

// clang-format off
#define DEFINE_CONSTRUCTOR(name, Type) int name(Type** object) { *object = new Type; return SUCCESS; }
#define DEFINE_DESTRUCTOR(name, Type) int name(Type* object) { delete object; return SUCCESS; }
// clang-format on

extern "C" {

DEFINE_CONSTRUCTOR(cublasLtCreate, Handle)
DEFINE_CONSTRUCTOR(cublasLtMatmulPreferenceCreate, Preference)
DEFINE_DESTRUCTOR(cublasLtDestroy, Handle)
DEFINE_DESTRUCTOR(cublasLtMatmulPreferenceDestroy, Preference)
DEFINE_DESTRUCTOR(cublasLtMatmulDescDestroy, MatmulDescriptor)
DEFINE_DESTRUCTOR(cublasLtMatrixLayoutDestroy, Layout)

int cublasLtMatmulDescCreate(MatmulDescriptor** descriptor, int compute_type, int scale_type) {
    if (compute_type != COMPUTE_32F || scale_type != CUDA_R_32F) return NOT_SUPPORTED;
    *descriptor = new MatmulDescriptor;
    return SUCCESS;
}

int cublasLtMatmulDescSetAttribute(MatmulDescriptor* descriptor, int attribute, const void* value,
                                   size_t byte_count) {
    if (attribute == DESC_TRANSA) return set_attribute(descriptor->transposes_a, value, byte_count);
    if (attribute == DESC_TRANSB) return set_attribute(descriptor->transposes_b, value, byte_count);
    return INVALID_VALUE;
}

int cublasLtMatrixLayoutCreate(Layout** layout, int dtype, uint64_t row_count,
                               uint64_t column_count, int64_t leading_dimension) {
    if (dtype != CUDA_R_32F && dtype != CUDA_R_16F) return NOT_SUPPORTED;
    *layout = new Layout{dtype, row_count, column_count, leading_dimension};
    return SUCCESS;
}

int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value,
                                         size_t byte_count) {
    if (attribute == PREF_MAX_WORKSPACE_BYTES) {
        return set_attribute(preference->workspace_bytes, value, byte_count);
    }
    if (attribute == PREF_REDUCTION_SCHEME_MASK) {
        return set_attribute(preference->reduction_schemes, value, byte_count);
    }
    if (attribute < PREF_MIN_ALIGNMENT_A_BYTES || attribute > PREF_MIN_ALIGNMENT_D_BYTES) {
        return INVALID_VALUE;
    }
    uint32_t& alignment = preference->alignments[attribute - PREF_MIN_ALIGNMENT_A_BYTES];
    return set_attribute(alignment, value, byte_count);
}

int cublasLtMatmulAlgoGetHeuristic(Handle*, const MatmulDescriptor* descriptor, const Layout* a,
                                   const Layout* b, const Layout* c, const Layout* d,
                                   const Preference* preference, int requested_count,
                                   HeuristicResult* results, int* result_count) {
    if (requested_count <= 0) return INVALID_VALUE;
    if (Status error = validate_matmul(*descriptor, *a, *b, *c, *d)) return error;
    *result_count = get_setting("SIM_NO_ALGORITHM", 0) ? 0 : 1;
    if (*result_count) *results = {{*preference}, preference->workspace_bytes, SUCCESS, 1, {}};
    return SUCCESS;
}

// D = alpha * op(A) * op(B) + beta * C
int cublasLtMatmul(Handle*, const MatmulDescriptor* descriptor, const float* alpha, const void* a,
                   const Layout* a_layout, const void* b, const Layout* b_layout, const float* beta,
                   const void* c, const Layout* c_layout, void* d, const Layout* d_layout,
                   const Preference* algorithm, char* workspace, size_t workspace_bytes,
                   Frontier* stream) {
    if (Status error = validate_matmul(*descriptor, *a_layout, *b_layout, *c_layout, *d_layout)) {
        return error;
    }
    if (workspace_bytes < algorithm->workspace_bytes || uintptr_t(workspace) % DEFAULT_ALIGNMENT) {
        return INVALID_VALUE;
    }
    const void* matrices[4] = {a, b, c, d};
    for (int index = 0; index < 4; index++) {
        if (uintptr_t(matrices[index]) % algorithm->alignments[index]) return NOT_SUPPORTED;
    }

    // The descriptors and the scalars are read now, and the matrices when the stream runs.
    auto run = [=, descriptor = *descriptor, alpha = *alpha, beta = *beta, a_layout = *a_layout,
                b_layout = *b_layout, c_layout = *c_layout, d_layout = *d_layout]() -> const char* {
        // Overwriting both ends of the workspace exposes one that is too short or is in use.
        size_t end_bytes = std::min<size_t>(workspace_bytes, 4096);
        memset(workspace, 0xff, end_bytes);
        memset(workspace + workspace_bytes - end_bytes, 0xff, end_bytes);

        std::vector<float> lhs = a_layout.load_dense(a, descriptor.transposes_a);
        std::vector<float> rhs = b_layout.load_dense(b, descriptor.transposes_b);
        size_t m = d_layout.row_count;
        size_t k = lhs.size() / m;
        for (size_t column = 0; column < d_layout.column_count; column++) {
            std::vector<float> sums(m);
            for (size_t inner = 0; inner < k; inner++) {
                float factor = rhs[column * k + inner];
                for (size_t row = 0; row < m; row++) {
                    sums[row] += lhs[inner * m + row] * factor;
                }
            }
            for (size_t row = 0; row < m; row++) {
                float addend = beta == 0 ? 0 : beta * c_layout.load(c, row, column);
                d_layout.store(d, row, column, alpha * sums[row] + addend);
            }
        }
        return nullptr;
    };
    int error = sim_enqueue_launch(stream, {"cublasLtMatmul", "cuBLASLt", 1, 1}, run);
    return error ? EXECUTION_FAILED : SUCCESS;
}
}
