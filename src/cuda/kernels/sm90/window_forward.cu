#define PASS WINDOW_FORWARD
#include "cuda/kernels/sm90/window.cuh"
