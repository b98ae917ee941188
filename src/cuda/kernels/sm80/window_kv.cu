#define PASS WINDOW_KV
#include "cuda/kernels/sm80/window.cuh"
