#define PASS PASS_K
#include "cuda/kernels/sm90/backward.cuh"
