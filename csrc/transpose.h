// Matrix copies and transposes of any size. Edge vectors overlap, so that no access is out of bounds.
#pragma once

#include "dtypes.h"

namespace {

// For each group of 2·Width lanes: the lower (or upper) half of a's group, then that of b's.
template <int Width, bool Upper, class Value, int... Lane>
INLINE Value interleave(Value a, Value b, std::integer_sequence<int, Lane...>) {
  constexpr int N = sizeof...(Lane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane + (Lane & Width ? N - Width : 0) + Upper * Width)...);
#else
  return __builtin_shuffle(a, b, Vector<int, N>{Lane + (Lane & Width ? N - Width : 0) + Upper * Width...});
#endif
}

template <int N, int Width = N / 2>
INLINE void transpose_tile(Vector<float, N> (&tile)[N]) {
  if constexpr (Width > 0) {
    UNROLL for (int r = 0; r < N; ++r) {
      if (r & Width) continue;
      const auto a = tile[r], b = tile[r + Width];
      tile[r] = interleave<Width, false>(a, b, std::make_integer_sequence<int, N>{});
      tile[r + Width] = interleave<Width, true>(a, b, std::make_integer_sequence<int, N>{});
    }
    transpose_tile<N, Width / 2>(tile);
  }
}

// dst[c][r] = src[r][c]
template <int N = kLanes, class Source, class Destination>
[[gnu::noinline]] void transpose(const Source* src, Index src_stride, Index row_count, Index column_count,
                                 Destination* dst, Index dst_stride) {
  if constexpr (N > 1) {
    if (min(row_count, column_count) < N)
      return transpose<get_narrower_width(N)>(src, src_stride, row_count, column_count, dst, dst_stride);
  }
  for (Index next_r = 0; next_r < row_count; next_r += N) {
    for (Index next_c = 0; next_c < column_count; next_c += N) {
      const Index r = min(next_r, row_count - N), c = min(next_c, column_count - N);
      Vector<float, N> tile[N];
      UNROLL for (int n = 0; n < N; ++n) tile[n] = load<N>(src + (r + n) * src_stride + c);
      transpose_tile<N>(tile);
      UNROLL for (int n = 0; n < N; ++n) store(dst + (c + n) * dst_stride + r, tile[n]);
    }
  }
}

// dst[r][c] = src[r][c]
template <int N = kLanes, class Source, class Destination>
INLINE void copy_matrix(const Source* src, Index src_stride, Index row_count, Index column_count,
                        Destination* dst, Index dst_stride) {
  if constexpr (N > 1) {
    if (column_count < N)
      return copy_matrix<get_narrower_width(N)>(src, src_stride, row_count, column_count, dst, dst_stride);
  }
  for (Index r = 0; r < row_count; ++r, src += src_stride, dst += dst_stride) {
    for (Index c = 0; c < column_count - N; c += N) store(dst + c, load<N>(src + c));
    store(dst + column_count - N, load<N>(src + column_count - N));
  }
}

}  // namespace
