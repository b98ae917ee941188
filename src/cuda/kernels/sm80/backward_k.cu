#define PASS PASS_K
#include "cuda/kernels/sm80/backward.cuh"
