#define PASS WINDOW_Q
#include "cuda/kernels/sm90/window.cuh"
