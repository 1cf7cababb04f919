// The simulated device: NVIDIA's published figures for each card and compute capability.
#pragma once
#include <cstdio>
#include <cstring>

#include "settings.h"

constexpr unsigned MAX_GRID_Y = 65535;
// A kernel must opt in to more dynamic shared memory, and to larger clusters, than these.
constexpr unsigned DEFAULT_SHARED_BYTES = 48 << 10;
constexpr unsigned MAX_PORTABLE_CLUSTER_SIZE = 8;

struct Architecture {
    int compute_capability;
    unsigned multiprocessor_shared_kib;
    unsigned block_shared_kib;
    unsigned max_cluster_size;
};

// In ascending order. A compute capability that is not listed uses the row before it.
constexpr Architecture ARCHITECTURES[] = {
    {75, 64, 64, 1},  {80, 164, 163, 1},  {86, 100, 99, 1},    {87, 164, 163, 1},
    {89, 100, 99, 1}, {90, 228, 227, 16}, {100, 228, 227, 16}, {120, 100, 99, 8},
};

struct Card {
    const char* key;
    const char* name;
    int compute_capability;
    unsigned multiprocessor_count;
    // A cluster runs on the multiprocessors of one GPU processing cluster (GPC).
    unsigned gpc_count;
    size_t memory_gib;
};

constexpr Card CARDS[] = {
    // The default holds exactly one cluster of the largest size, so that small problems fill it.
    {"default", "CUDA device", 90, 16, 1, 16},
    {"GTX 1660", "NVIDIA GeForce GTX 1660", 75, 22, 3, 6},
    {"T4", "Tesla T4", 75, 40, 5, 16},
    {"RTX 3060", "NVIDIA GeForce RTX 3060", 86, 28, 3, 12},
    {"A100", "NVIDIA A100-SXM4-40GB", 80, 108, 7, 40},
    {"RTX 4090", "NVIDIA GeForce RTX 4090", 89, 128, 11, 24},
    {"H100", "NVIDIA H100 80GB HBM3", 90, 132, 8, 80},
    {"RTX 5090", "NVIDIA GeForce RTX 5090", 120, 170, 11, 32},
};

struct Device : Card {
    Architecture architecture = ARCHITECTURES[0];

    explicit Device(const Card& card) : Card(card) {
        compute_capability = get_setting("SIM_ARCH", compute_capability);
        multiprocessor_count = get_setting("SIM_MULTIPROCESSORS", multiprocessor_count);
        for (const Architecture& row : ARCHITECTURES) {
            if (row.compute_capability <= compute_capability) architecture = row;
        }
    }

    size_t get_total_bytes() const {
        return memory_gib << 30;
    }

    unsigned get_max_block_shared_bytes() const {
        return architecture.block_shared_kib << 10;
    }

    // Returns how many clusters run concurrently, at one block per multiprocessor. The
    // multiprocessors are assumed to be spread evenly over the GPCs; on a real card that varies.
    unsigned count_active_clusters(unsigned cluster_size) const {
        unsigned cluster_count = 0;
        for (unsigned gpc = 0; gpc < gpc_count; gpc++) {
            cluster_count += (multiprocessor_count + gpc) / gpc_count / cluster_size;
        }
        return cluster_count;
    }
};

inline const Card& find_card(const char* key) {
    for (const Card& card : CARDS) {
        if (strcmp(card.key, key) == 0) return card;
    }
    fprintf(stderr, "CUDA simulator: SIM_CARD=%s is not a card in device.h\n", key);
    abort();
}

inline const Device& get_device() {
    static const Device device(getenv("SIM_CARD") ? find_card(getenv("SIM_CARD")) : CARDS[0]);
    return device;
}
