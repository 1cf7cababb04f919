// A kernel takes one struct, `Arguments`, which the host fills from a matching Rust struct
// (arguments.rs). The PTX build appends a check of each field, so a mismatch in name, type or
// offset does not compile.
#pragma once
#include "intrinsics.cuh"

// The host represents every pointer as an `Address`.
struct Address {};

template <typename Kernel, typename Host>
constexpr bool SAME_TYPE = false;

template <typename T>
constexpr bool SAME_TYPE<T, T> = true;

template <typename T>
constexpr bool SAME_TYPE<T*, Address> = true;

template <typename T, int LEN>
constexpr bool SAME_TYPE<T* [LEN], Address[LEN]> = true;

#define CHECK_FIELD(field, HostType, host_offset)                                                  \
    static_assert(SAME_TYPE<decltype(Arguments::field), HostType> &&                               \
                      OFFSET_OF(Arguments, field) == host_offset,                                  \
                  "the host's `" #field "` has another type or offset");

#define CHECK_SIZE(Struct, host_size)                                                              \
    static_assert(sizeof(Struct) == host_size, "the host's " #Struct " has other fields");

// Detects a field that only the kernel declares, even if it lies in the host struct's padding.
#define CHECK_NAMES(...)                                                                           \
    DEVICE void bind_every_field(const Arguments& arguments) {                                     \
        [[maybe_unused]] auto& [__VA_ARGS__] = arguments;                                          \
    }
