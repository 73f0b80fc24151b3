// For bfloat16 tensors, using Arm's bfdot.
constexpr int kLanes = 4, kRegisters = 32, kKR = 2;
#include "kernels.h"

const Kernels bfdot_kernels = kKernels;
