#define PASS WINDOW_FORWARD
#include "cuda/kernels/sm80/window.cuh"
