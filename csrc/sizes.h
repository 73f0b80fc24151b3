// Integer arithmetic, ranges and their partitioning.
#pragma once

#include <cassert>

#include "abi.h"

namespace {

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index clamp(Index value, Index low, Index high) { return max(low, min(value, high)); }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr Index kCacheLineFloats = 16;

// Rounds up to an odd number of cache lines, which maps successive rows to different cache sets.
constexpr Index get_padded_stride(Index float_count) {
  return (ceil_div(float_count, kCacheLineFloats) | 1) * kCacheLineFloats;
}

struct Range {
  Index start, size;
  Index end() const { return start + size; }
  bool is_within(Index extent) const { return start >= 0 && size >= 0 && end() <= extent; }
};

// Splits [0, total) into `count` chunks of multiples of `unit`. Their sizes differ by at most one unit, so
// that no edge tile is nearly empty. Only the last unit may be partial.
struct Chunks {
  Index count, total, unit, base_units, larger_count;

  // Gives fewer than `count` chunks if there are fewer units, but at least one.
  static Chunks with_max_count(Index count, Index total, Index unit = 1) {
    const Index unit_count = ceil_div(total, unit), chunk_count = clamp(count, 1, unit_count);
    return {chunk_count, total, unit, unit_count / chunk_count, unit_count % chunk_count};
  }
  static Chunks with_max_size(Index size, Index total, Index unit = 1) {
    assert(size >= unit);
    return with_max_count(ceil_div(ceil_div(total, unit), size / unit), total, unit);
  }

  Range operator[](Index chunk) const {
    assert(0 <= chunk && chunk < count);
    const Index start = (chunk * base_units + min(chunk, larger_count)) * unit;
    return {start, min((base_units + (chunk < larger_count)) * unit, total - start)};
  }
};

// Identifies one of `count` tasks that divide a range of work among them.
struct TaskPartition {
  Index index = 0, count = 1;

  // This task's range of [0, item_count), which may be empty.
  Range get_range(Index item_count) const {
    assert(0 <= index && index < count);
    const Index start = item_count * index / count;
    return {start, item_count * (index + 1) / count - start};
  }
};

}  // namespace
