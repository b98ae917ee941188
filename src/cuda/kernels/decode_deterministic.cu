constexpr bool DETERMINISTIC = true;
#include "cuda/kernels/decode/step.cuh"
