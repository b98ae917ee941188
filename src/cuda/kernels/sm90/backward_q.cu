#define PASS PASS_Q
#include "cuda/kernels/sm90/backward.cuh"
