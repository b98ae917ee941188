#define PASS WINDOW_V
#include "cuda/kernels/sm80/window.cuh"
