#define PASS WINDOW_K
#include "cuda/kernels/sm80/window.cuh"
