// The environment variables that configure the simulator.
//
// The device:
//   SIM_CARD             a card in device.h, such as `T4` or `RTX 4090`
//   SIM_ARCH             overrides the card's compute capability: 90 for 9.0
//   SIM_MULTIPROCESSORS  overrides the card's multiprocessor count
//   SIM_INTEGRATED       1 for a device that shares the host's memory
//   SIM_DRIVER           the CUDA version: 13000 for 13.0
//   SIM_FREE             the free bytes that cuMemGetInfo reports
//   SIM_REALLY_FREE      the allocated bytes after which cuMemAlloc fails
//
// Execution:
//   SIM_KERNEL_DIRECTORY the kernel sources, with the simulator's intrinsics.cuh and runtime.h
//   SIM_SEED             seeds the order of blocks, warps and lanes, and the delay of each write
//   SIM_LAUNCH_LOG       a file that gets a line for each executed launch: the kernel, the module
//                        and the grid, separated by tabs
//
// Faults in the API:
//   SIM_INIT_ERROR       the result of cuInit
//   SIM_CONTEXT_ERROR    the result of cuDevicePrimaryCtxRetain
//   SIM_LOST_AFTER       the number of graph launches that succeed before the device is lost
//   SIM_LOST_ERROR       the sticky error that reports that loss
//   SIM_NO_ALGORITHM     1 if cublasLtMatmulAlgoGetHeuristic finds no algorithm
//
// Faults in kernels. Each is a comma-separated list of prefixes of `KERNEL MODULE`:
//   SIM_BROKEN           the launch does nothing
//   SIM_FAULTY           the launch accesses an illegal address, which is a sticky error
//   SIM_BROKEN_MBARRIER  after an mbarrier's first phase, a wait on it returns immediately
//   SIM_DROPPED_WRITES   writes to other blocks never arrive, so the launch deadlocks
#pragma once
#include <cstdlib>
#include <sstream>
#include <string>

inline long get_setting(const char* name, long default_value) {
    const char* value = getenv(name);
    return value ? atol(value) : default_value;
}

// Returns whether `text` starts with one of the prefixes that the variable `name` lists.
inline bool matches_setting(const char* name, const std::string& text) {
    const char* value = getenv(name);
    if (!value) return false;
    std::istringstream prefixes(value);
    for (std::string prefix; std::getline(prefixes, prefix, ',');) {
        if (text.rfind(prefix, 0) == 0) return true;
    }
    return false;
}
