// How the driver and cuBLASLt put work on a stream.
#pragma once
#include <functional>
#include <string>
#include <vector>

// A stream or an event. During a capture, it holds the nodes that later work must wait for.
typedef std::vector<int> Frontier;

struct LaunchInfo {
    std::string kernel;
    std::string module;
    unsigned grid_x;
    unsigned grid_y;
};

// Enqueues `run` with the faults and the logging that the settings select for `info`. `run` returns
// the cause of a sticky error, or null. The result is a CUresult.
int sim_enqueue_launch(Frontier* stream, const LaunchInfo& info, std::function<const char*()> run);
