#define PASS PASS_V
#include "cuda/kernels/sm90/backward.cuh"
