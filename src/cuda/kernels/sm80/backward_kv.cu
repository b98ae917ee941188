#define PASS PASS_KV
#include "cuda/kernels/sm80/backward.cuh"
