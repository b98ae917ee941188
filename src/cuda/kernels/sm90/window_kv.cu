#define PASS WINDOW_KV
#include "cuda/kernels/sm90/window.cuh"
