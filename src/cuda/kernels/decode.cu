constexpr bool DETERMINISTIC = false;
#include "cuda/kernels/decode/step.cuh"
