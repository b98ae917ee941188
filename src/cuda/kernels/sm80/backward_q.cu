#define PASS PASS_Q
#include "cuda/kernels/sm80/backward.cuh"
