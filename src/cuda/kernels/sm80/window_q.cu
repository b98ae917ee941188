#define PASS WINDOW_Q
#include "cuda/kernels/sm80/window.cuh"
