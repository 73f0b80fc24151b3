// bfloat16 dot-product instructions (vdpbf16ps, bfdot) multiply two bfloat16 values by two others and add
// both products to a float32 lane, at the cost of one multiply-add. Builds that use them have kKR = 2: each
// 32-bit word of a packed operand holds two elements that are adjacent along k. With kKR = 1, a word is one
// float.
#pragma once

#if defined(__AVX512BF16__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#endif

#include "dtypes.h"

namespace {

template <int KR>
INLINE Vec multiply_add(Vec acc, Vec lhs, Vec rhs) {
  if constexpr (KR == 1) {
    return acc + lhs * rhs;
  } else {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(acc, (__m512bh)lhs, (__m512bh)rhs);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    return vbfdotq_f32(acc, vreinterpretq_bf16_f32(lhs), vreinterpretq_bf16_f32(rhs));
#else  // emulated, so that any machine can test this path
    const auto get_low = [](Vec words) { return (Vec)((Bits<>)words << 16); };
    const auto get_high = [](Vec words) { return (Vec)((Bits<>)words & 0xFFFF0000); };
    return acc + get_low(lhs) * get_low(rhs) + get_high(lhs) * get_high(rhs);
#endif
  }
}

constexpr Index count_words(Index element_count) { return ceil_div(element_count, kKR); }

// Broadcasts a word to every lane. Two packed bfloat16 values must not pass through float arithmetic.
INLINE Vec broadcast(const float* word) {
  if constexpr (kKR == 1) return splat(*word);
  std::uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  return (Vec)(bits + Bits<>{});
}

// For a reduction over rows: packs each two rows of `width` floats into one row of words, in place.
INLINE void pack_bf16_across_rows(float* matrix, Index row_count, Index width) {
  if constexpr (kKR == 2) {
    for (Index k = 0; k < row_count; k += 2) {
      for (Index offset = 0; offset < width; offset += kLanes) {
        const Vec first = load(matrix + k * width + offset);
        const Vec second = k + 1 < row_count ? load(matrix + (k + 1) * width + offset) : Vec{};
        const Bits<> words = to_bfloat16<kLanes>(first) >> 16 | (to_bfloat16<kLanes>(second) & 0xFFFF0000);
        store(matrix + k / 2 * width + offset, (Vec)words);
      }
    }
  }
}

// For a reduction along a row: packs each two floats into one word, in place. Reads up to the next multiple
// of kLanes.
INLINE void pack_bf16_along_row(float* row, Index element_count) {
  if constexpr (kKR == 2) {
    if (element_count % 2) row[element_count] = 0;
    for (Index offset = 0; offset < element_count; offset += kLanes)
      store(reinterpret_cast<Bfloat16*>(row) + offset, load(row + offset));
  }
}

}  // namespace
