// Helpers of the kSparseGrad variants. Where a layer's ReLU output is zero, so is its grad_output. That
// sparsity is unstructured, so no operand can be reused from registers: the loop loads one vector for each
// multiply-add. It is still faster than the dense kernel, because the panel stays in L1 and about half of its
// rows are skipped. It handles the hidden channels, to which the LUT variants do not apply.
#pragma once

#include "microkernel.h"

namespace {

constexpr int kSparseGradNV = kLanes == 16 ? 8 : 10;  // enough accumulators to hide the FMA latency
constexpr Index kSparseGradKC = 64;                   // panel rows: one for each bit of a mask

// Sets bit r of masks[c] where values[r][c] is nonzero. `column_count` is rounded up to a multiple of kLanes.
void compute_nonzero_masks(const float* values, Index stride, Index row_count, Index column_count,
                           std::uint64_t* masks) {
  assert(row_count <= kSparseGradKC);
  for (Index c = 0; c < column_count; c += kLanes) {
    Bits<> halves[2] = {};
    for (Index half = 0; half < 2; ++half) {
      auto bits = halves[half];
      for (Index r = min(row_count, 32 * (half + 1)) - 1; r >= 32 * half; --r) {
        bits = bits + bits - decltype(bits)(load(values + r * stride + c) != 0);
      }
      halves[half] = bits;
    }
    for (Index lane = 0; lane < kLanes; ++lane)
      masks[c + lane] = std::uint64_t{halves[1][lane]} << 32 | halves[0][lane];
  }
}

// dst += Σ_r scalars[r] · panel[r], over the set bits r of `mask`. With `overwrite`, dst is assigned instead.
template <int NV>
INLINE void accumulate_masked_rows(std::uint64_t mask, const float* scalars, const float* panel, Index stride,
                                   bool overwrite, float* dst) {
  Vec acc[NV] = {};
  for (; mask; mask &= mask - 1) {
    const Index r = __builtin_ctzll(mask);
    const Vec scalar = splat(scalars[r]);
    const float* src = panel + r * stride;
    asm("" : "+r"(src));  // prevents indexed addressing, which makes the loads slower
    UNROLL for (int v = 0; v < NV; ++v) acc[v] += scalar * load(src + v * kLanes);
  }
  if (!overwrite) {
    UNROLL for (int v = 0; v < NV; ++v) acc[v] += load(dst + v * kLanes);
  }
  UNROLL for (int v = 0; v < NV; ++v) store(dst + v * kLanes, acc[v]);
}

// Prefetches the next panel, one row at a time, while the current panel is in use.
class Prefetcher {
 public:
  Prefetcher(const float* first, Index stride)
      : next_(reinterpret_cast<Index>(first)), stride_(stride * sizeof(float)) {}

  template <int NV>
  INLINE void prefetch_row() {
    UNROLL for (int offset = 0; offset <= NV * kLanes; offset += kCacheLineFloats) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + offset * sizeof(float)), 0, 2);
    }
    next_ += stride_;
  }

 private:
  Index next_;  // an integer, because it may point past the end of the buffer
  const Index stride_;
};

}  // namespace
