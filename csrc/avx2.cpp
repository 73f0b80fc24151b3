constexpr int kLanes = 8, kRegisters = 16, kKR = 1;
#include "kernels.h"

const Kernels avx2_kernels = kKernels;
