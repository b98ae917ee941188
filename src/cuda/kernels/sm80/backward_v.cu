#define PASS PASS_V
#include "cuda/kernels/sm80/backward.cuh"
