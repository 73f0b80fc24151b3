// Lookup tables for the LUT variants (the Method of Four Russians). Under a head with one output, the
// gradient of a pooled ReLU channel is u[b] · w[h] · mask. With u and w folded into the other operand, both
// gradients are products of a bit matrix and a float matrix. The 16 subset sums of each four rows of floats
// are precomputed, so that one load and one addition replace four multiply-adds.
#pragma once

#include "row_major.h"
#include "steps.h"

namespace {

constexpr Index kLutMC = 576;  // rows in a row block; large, to amortize filling the tables

// The tables for one 32-bit mask word, which cover 32 rows of NV vectors. They fit in L1.
class LookupTables {
  static constexpr int kIndexBits = 4, kEntryCount = 1 << kIndexBits, kTableCount = kMaskBits / kIndexBits;

 public:
  static constexpr int kNV = kLanes == 16 ? 3 : 40 / kLanes;

  explicit LookupTables(Scratch& scratch)
      : data_(scratch.allocate(kTableCount * kEntryCount * kNV * kLanes)) {}

  // `load_row(k, v)` returns vector v of row k.
  template <int NV, class LoadRow>
  INLINE void fill(Index row_count, LoadRow load_row) {
    assert(1 <= row_count && row_count <= kMaskBits);
    table_count_ = ceil_div(row_count, kIndexBits);
    for (Index table_index = 0; table_index < table_count_; ++table_index) {
      float* const table = data_ + table_index * kEntryCount * NV * kLanes;
      for (int v = 0; v < NV; ++v) {
        Vec terms[kIndexBits], sums[kEntryCount / 2] = {};
        UNROLL for (int n = 0; n < kIndexBits; ++n) terms[n] =
            table_index * kIndexBits + n < row_count ? load_row(table_index * kIndexBits + n, v) : Vec{};
        UNROLL for (int n = 0; n < kEntryCount / 2; ++n) {
          if (n)
            sums[n] = n & (n - 1) ? sums[n & (n - 1)] + terms[__builtin_ctz(n)] : terms[__builtin_ctz(n)];
          store(table + (n * NV + v) * kLanes, sums[n]);
          store(table + ((n + kEntryCount / 2) * NV + v) * kLanes, sums[n] + terms[kIndexBits - 1]);
        }
      }
    }
  }

  // For each n < count: dst[n] += the rows whose bits are set in `get_word(n)`. With `overwrite`, dst[n] is
  // assigned instead.
  template <int NV, class GetWord>
  INLINE void accumulate_rows(Index count, GetWord get_word, bool overwrite, float* dst) const {
    // Specializes the common case, so that its loop has a constant trip count.
    if (table_count_ == kTableCount)
      return accumulate_entries<NV>(count, get_word, overwrite, dst, kTableCount);
    accumulate_entries<NV>(count, get_word, overwrite, dst, table_count_);
  }

 private:
  template <int NV, class GetWord>
  INLINE void accumulate_entries(Index count, GetWord get_word, bool overwrite, float* dst,
                                 Index table_count) const {
    const float* const data = data_;
    for (Index n = 0; n < count; ++n, dst += NV * kLanes) {
      std::uint32_t bits = get_word(n);
      Vec acc[NV];
      const float* entry = data + bits % kEntryCount * Index{NV * kLanes};
      UNROLL for (int v = 0; v < NV; ++v) acc[v] = load(entry + v * kLanes);
      _Pragma("GCC unroll 8") for (Index table_index = 1; table_index < table_count; ++table_index) {
        bits >>= kIndexBits;
        entry = data + bits % kEntryCount * Index{NV * kLanes};
        asm("" : "+r"(entry));  // prevents indexed addressing, which makes the loads slower
        UNROLL for (int v = 0; v < NV; ++v) acc[v] +=
            load(entry + (table_index * kEntryCount * NV + v) * kLanes);
      }
      if (!overwrite) {
        UNROLL for (int v = 0; v < NV; ++v) acc[v] += load(dst + v * kLanes);
      }
      UNROLL for (int v = 0; v < NV; ++v) store(dst + v * kLanes, acc[v]);
    }
  }

  float* const data_;
  Index table_count_ = 0;
};

INLINE std::uint32_t load_word(const float* address) {
  std::uint32_t bits;
  std::memcpy(&bits, address, sizeof bits);
  return bits;
}

// The ReLU mask packs 32 channels into a word. This transpose packs 32 rows of a RowList into a word.
class TransposedMask {
 public:
  TransposedMask(Index H, Index row_count, Scratch& scratch)
      : word_count_(ceil_div(H, kMaskBits)),
        stride_(get_padded_stride(ceil_div(row_count, kMaskBits) * word_count_)),
        data_(scratch.allocate<std::uint32_t>(kMaskBits * stride_)) {}

  // Transposes each tile of 32 × 32 bits, with one tile in each lane.
  void transpose_rows(ChannelMajorView mask, RowList list) {
    const Index tile_count = ceil_div(list.size, kMaskBits) * word_count_, stride = stride_,
                word_count = word_count_;
    std::uint32_t* const data = data_;
    for (Index r = 0; r < kMaskBits; ++r) {
      for (Index offset = 0; offset < tile_count; offset += kLanes)
        store(data + r * stride + offset, Bits<>{});
    }
    for (Index first = 0; first < list.size; first += kMaskBits) {
      const Index count = min(kMaskBits, list.size - first);
      for (Index word = 0; word < word_count; ++word) {
        std::uint32_t* const tile = data + first / kMaskBits * word_count + word;
        _Pragma("GCC unroll 4") for (Index r = 0; r < count; ++r) tile[r * stride] =
            load_word(mask[word] + list.rows[first + r]);
      }
    }
    for (Index offset = 0; offset < tile_count; offset += kLanes) {
      swap_blocks<16>(data + offset, stride, 0x0000FFFF);
      swap_blocks<8>(data + offset, stride, 0x00FF00FF);
      swap_blocks<4>(data + offset, stride, 0x0F0F0F0F);
      swap_blocks<2>(data + offset, stride, 0x33333333);
      swap_blocks<1>(data + offset, stride, 0x55555555);
    }
  }

  // Returns a function from h to that channel's word for the 32 rows from `first`.
  auto get_word_loader(Index first) const {
    return [words = data_ + first / kMaskBits * word_count_, stride = stride_](Index h) {
      return words[(h & (kMaskBits - 1)) * stride + std::uint64_t(h) / kMaskBits];
    };
  }

 private:
  template <int Size>
  INLINE static void swap_blocks(std::uint32_t* tile, Index stride, std::uint32_t low_mask) {
    UNROLL for (int r = 0; r < kMaskBits; ++r) {
      if (r & Size) continue;
      const Bits<> a = load(tile + r * stride), b = load(tile + (r + Size) * stride);
      const Bits<> differing = (a >> Size ^ b) & low_mask;
      store(tile + r * stride, a ^ differing << Size);
      store(tile + (r + Size) * stride, b ^ differing);
    }
  }

  const Index word_count_, stride_;
  std::uint32_t* const data_;
};

}  // namespace
