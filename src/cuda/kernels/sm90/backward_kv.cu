#define PASS PASS_KV
#include "cuda/kernels/sm90/backward.cuh"
