// Weights packed in the order in which the input-gradient microkernels read them.
#pragma once

#include "weights.h"

namespace {

// One i and `size` consecutive j. If `size` is a multiple of kLanes, the last tile of an i includes padding.
struct PairTile {
  Index i, j, size;
  Index offset;  // the total size of all earlier tiles
};

// The weights as [k block][tile][h][j], with `kr` consecutive h in each word.
class PackedWeights {
 public:
  const Weights source;
  const Chunks k_blocks;  // chunks of H, small enough for a panel to stay in L1

  // A tile has up to `width` values of j, in multiples of `unit`.
  PackedWeights(const Weights& weights, const Threads& threads, Index kc, Index width, Index unit, int kr)
      : source(weights),
        k_blocks(Chunks::with_max_size(kc, weights.H, kr)),
        kr_(kr),
        tile_rows_(weights.P),
        size_(build_tile_rows(width, unit)),
        packed_(ceil_div(weights.H, kr) * size_) {
    const Index i_chunk_count = ceil_div(weights.P, kReadChunkSize),
                group_count = ceil_div(k_blocks[0].size, kChannelsPerTask);
    run_tasks(limit_threads(threads, kPackCost * weights.H * size_),
              k_blocks.count * group_count * i_chunk_count, [&](Index task, Scratch scratch) {
                const Index i = task % i_chunk_count * kReadChunkSize,
                            h = task / i_chunk_count % group_count * kChannelsPerTask;
                const Range h_range = k_blocks[task / i_chunk_count / group_count];
                if (h < h_range.size)
                  pack(h_range, {h, min(kChannelsPerTask, h_range.size - h)},
                       {i, min(kReadChunkSize, weights.P - i)}, scratch);
              });
  }

  template <class Visit>
  INLINE void for_each_tile(Range i_range, Visit visit) const {
    assert(i_range.is_within(source.P));
    for (Index i = i_range.start; i < i_range.end(); ++i) {
      const Index first = source.get_first_j(i), offset = tile_rows_[i].offset;
      const Chunks j_chunks = tile_rows_[i].j_chunks;
      for (Index chunk = 0; chunk < j_chunks.count; ++chunk) {
        visit(
            PairTile{i, first + j_chunks[chunk].start, j_chunks[chunk].size, offset + j_chunks[chunk].start});
      }
    }
  }

  float* get_first_tile(Range h_range, Index i) const {
    return get_tile(h_range, {i, 0, 0, tile_rows_[i].offset});
  }
  float* get_tile(Range h_range, const PairTile& tile) const {
    assert(h_range.is_within(source.H) && tile.offset + tile.size <= size_);
    return packed_ + h_range.start / kr_ * size_ + tile.offset * ceil_div(h_range.size, kr_);
  }

 private:
  static constexpr Index kChannelsPerTask = 16;  // enough to fill complete cache lines of any tile

  // The tiles of one i.
  struct TileRow {
    Chunks j_chunks;
    Index offset;
  };

  Index build_tile_rows(Index width, Index unit) {
    Index offset = 0;
    for (Index i = 0; i < source.P; ++i) {
      tile_rows_[i] = {Chunks::with_max_size(width, round_up(source.m - source.get_first_j(i), unit), unit),
                       offset};
      offset += tile_rows_[i].j_chunks.total;
    }
    return offset;
  }

  // `channels` is relative to h_range.start.
  void pack(Range h_range, Range channels, Range i_range, Scratch scratch) const {
    const Index first = source.count_before(i_range.start),
                stride = round_up(source.count_before(i_range.end()) - first, kLanes);
    float* const staging = scratch.allocate(kChannelsPerTask * stride);
    float* const transposed = scratch.allocate(kReadChunkSize * source.m);
    for (Index n = 0; n < channels.size; ++n)
      source.read(h_range.start + channels.start + n, i_range, staging + n * stride, transposed);
    if (kr_ == 2) pack_bf16_across_rows(staging, channels.size, stride);
    const Index word_count = ceil_div(channels.size, kr_);
    for_each_tile(i_range, [&](const PairTile& tile) {
      const Index unpadded_size = min(tile.size, source.m - tile.j);
      float* const dst = get_tile(h_range, tile) + channels.start / kr_ * tile.size;
      if (unpadded_size < tile.size) std::memset(dst, 0, word_count * tile.size * sizeof(float));
      copy_matrix(staging + source.get_index(tile.i, tile.j) - first, stride, word_count, unpadded_size, dst,
                  tile.size);
    });
  }

  const int kr_;
  const Buffer<TileRow> tile_rows_;
  const Index size_;
  const Buffer<> packed_;
};

}  // namespace
