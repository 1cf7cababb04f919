// The persistent RNN kernels: a whole sequence in one launch. See persistent.cuh.
#include "persistent_backward.cuh"
#include "persistent_forward.cuh"
