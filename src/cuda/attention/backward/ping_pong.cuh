// The ping-pong of the Hopper backwards, which have exactly two consumer warpgroups.
#pragma once

#include "cuda/lib/pipeline.cuh"

// ping_pong_signal<2>, with the barrier found by a subtraction rather than a comparison.
DEVICE void ping_pong_signal_other(int warpgroup) { bar_arrive(2 - warpgroup, 256); }
