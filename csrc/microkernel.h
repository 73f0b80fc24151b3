// The GEMM microkernel that all passes share, and its register blocking.
#pragma once

#include "bf16_dot.h"

namespace {

// A quarter of the registers are reserved for the operands.
constexpr int kAccumulators = kRegisters * 3 / 4;

// The MR that uses all accumulators at a width of NV vectors. Above 12, the row pointers would spill.
constexpr int get_max_mr(int NV) { return min(kAccumulators / NV, 12); }

// The width of the dense microkernels, in vectors and in floats.
constexpr int kDefaultNV = kRegisters == 32 ? 3 : 2;
constexpr Index kNR = kDefaultNV * kLanes;

// An MR × NV tile of accumulator vectors, held in registers. With KR = 2, each operand lane holds two
// bfloat16 values.
template <int MR, int NV, int KR = 1>
struct Microkernel {
  Vec acc[MR][NV];

  // acc[r][v] = Σ_k load_lhs(k, r) · load_rhs(k, v), for k < kc. Requires kc >= 1.
  template <class LoadLhs, class LoadRhs>
  INLINE Microkernel(Index kc, LoadLhs load_lhs, LoadRhs load_rhs) {
    assert(kc >= 1);
    for_each([](int, int, Vec& value) { value = Vec{}; });
    Index k = 0;
    do {
      Vec rhs[NV];
      UNROLL for (int v = 0; v < NV; ++v) rhs[v] = load_rhs(k, v);
      UNROLL for (int r = 0; r < MR; ++r) {
        const Vec lhs = load_lhs(k, r);
        UNROLL for (int v = 0; v < NV; ++v) acc[r][v] = multiply_add<KR>(acc[r][v], lhs, rhs[v]);
      }
    } while (++k < kc);
  }

  template <class Visit>
  INLINE void for_each(Visit visit) {
    UNROLL for (int r = 0; r < MR; ++r) { UNROLL for (int v = 0; v < NV; ++v) visit(r, v, acc[r][v]); }
  }
};

// Calls `run(IntConstant<min(size, MaxSize)>)`, for a run-time `size` of at least 1.
template <int MaxSize, class Run>
INLINE void dispatch_size(Index size, Run run) {
  assert(size >= 1);
  if constexpr (MaxSize > 1) {
    if (size < MaxSize) return dispatch_size<MaxSize - 1>(size, run);
  }
  run(IntConstant<MaxSize>{});
}

}  // namespace
