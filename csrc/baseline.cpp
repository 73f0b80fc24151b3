// 128-bit vectors: NEON on Arm, SSE2 on x86.
#if defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32, kKR = 1;
#else
constexpr int kLanes = 4, kRegisters = 16, kKR = 1;
#endif
#include "kernels.h"

const Kernels baseline_kernels = kKernels;
