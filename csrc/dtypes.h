// Loads and stores that convert between float32 and the 16-bit dtypes, so that no tensor needs a converted
// copy.
#pragma once

#include "simd.h"

namespace {

struct Bfloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

template <int N, class Element16>
INLINE Bits<N> load_bits16(const Element16* src) {
  return __builtin_convertvector(load<N>(reinterpret_cast<const std::uint16_t*>(src)), Bits<N>);
}

template <int N, class Element16>
INLINE void store_bits16(Element16* dst, Bits<N> bits) {
  const auto narrowed = __builtin_convertvector(bits, Vector<std::uint16_t, N>);
  std::memcpy(dst, &narrowed, sizeof narrowed);
}

// Returns bfloat16 bits in the upper 16 bits of each lane, rounded to nearest even.
template <int N>
INLINE Bits<N> to_bfloat16(Vector<float, N> value) {
  const auto bits = (Bits<N>)value;
  return (bits + 0x7FFF + (bits >> 16 & 1)) | (Bits<N>)(value != value);
}

template <int N = kLanes>
INLINE Vector<float, N> load(const Bfloat16* src) {
  return (Vector<float, N>)(load_bits16<N>(src) << 16);
}

template <class Value>
INLINE void store(Bfloat16* dst, Value value) {
  constexpr int N = sizeof(Value) / sizeof(float);
  store_bits16<N>(dst, to_bfloat16<N>(value) >> 16);
}

template <class Mask, class Value>
INLINE Value blend(Mask mask, Value if_set, Value if_clear) {
  return (if_set & (Value)mask) | (if_clear & ~(Value)mask);
}

constexpr std::uint32_t kExponentBiasDelta = (127 - 15) << 23;  // float32's bias minus float16's

template <int N = kLanes>
INLINE Vector<float, N> load(const Float16* src) {
  using Floats = Vector<float, N>;
  const Bits<N> bits = load_bits16<N>(src);
  const auto magnitude = (Vector<std::int32_t, N>)(bits & 0x7FFF);
  const Bits<N> normal = ((Bits<N>)magnitude << 13) + kExponentBiasDelta;
  const Floats denormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  const Bits<N> finite = blend(magnitude < 0x400, (Bits<N>)denormal, normal);
  return (Floats)(blend(magnitude < 0x7C00, finite, normal + kExponentBiasDelta) | (bits & 0x8000) << 16);
}

template <class Value>
INLINE void store(Float16* dst, Value value) {
  constexpr int N = sizeof(Value) / sizeof(float);
  const Bits<N> bits = (Bits<N>)value & 0x7FFFFFFF;
  const auto magnitude = (Vector<std::int32_t, N>)bits;
  const Bits<N> normal = (bits - kExponentBiasDelta + 0xFFF + (bits >> 13 & 1)) >> 13;
  // Floats just above 0.5 have the spacing of float16's denormals, so the addition does the rounding.
  const Bits<N> denormal = (Bits<N>)((Value)bits + 0.5f) - 0x3F000000;
  const Bits<N> infinite = ((Bits<N>)(magnitude > 0x7F800000) & 0x200) | 0x7C00;
  const Bits<N> finite = blend(magnitude < 0x38800000, denormal, normal);
  store_bits16<N>(dst, blend(magnitude < 0x47800000, finite, infinite) | ((Bits<N>)value >> 16 & 0x8000));
}

// Calls `visit` with `tensor.data` cast to its element type.
template <class Visit>
INLINE void dispatch_dtype(TensorRef tensor, Visit visit) {
  if (tensor.dtype == kFloat32) return visit(static_cast<float*>(tensor.data));
  if (tensor.dtype == kBfloat16) return visit(static_cast<Bfloat16*>(tensor.data));
  return visit(static_cast<Float16*>(tensor.data));
}

constexpr Index get_element_size(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

TensorRef advance(TensorRef tensor, Index element_count) {
  if (!tensor.data) return tensor;
  return {static_cast<char*>(tensor.data) + element_count * get_element_size(tensor.dtype), tensor.dtype};
}

}  // namespace
