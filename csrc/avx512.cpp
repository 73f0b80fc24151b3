constexpr int kLanes = 16, kRegisters = 32, kKR = 1;
#include "kernels.h"

const Kernels avx512_kernels = kKernels;
