// For bfloat16 tensors, using vdpbf16ps.
constexpr int kLanes = 16, kRegisters = 32, kKR = 2;
#include "kernels.h"

const Kernels avx512bf16_kernels = kKernels;
