// Row index lists and row-major copies, for the kernels that gather individual rows of a row block.
#pragma once

#include "channel_major.h"

namespace {

// Row indexes. `find_nonzeros` pads them with the index of RowMajorBuffer's zero row, so that a microkernel
// may read past `size`.
struct RowList {
  std::uint16_t* rows;
  Index size;

  static RowList allocate(Scratch& scratch, Index row_count) {
    return {scratch.allocate<std::uint16_t>(get_capacity(row_count)), 0};
  }
  static constexpr Index get_capacity(Index row_count) { return row_count + get_max_mr(1); }

  // Selects the rows in which `channel`, a ReLU's output, is nonzero.
  void find_nonzeros(const float* channel, Index row_count) {
    assert(row_count <= UINT16_MAX);
    std::uint16_t* const indexes = rows;
    Index nonzero_count = 0;
    _Pragma("GCC unroll 4") for (Index row = 0; row < row_count; ++row) {
      std::uint32_t bits;  // a ReLU never outputs -0, so comparing bits is enough
      std::memcpy(&bits, channel + row, sizeof bits);
      indexes[nonzero_count] = row;
      nonzero_count += bits != 0;
    }
    for (Index n = 0; n < get_max_mr(1); ++n) indexes[nonzero_count + n] = row_count;
    size = nonzero_count;
  }

  void select_all(Index row_count) {
    assert(row_count <= UINT16_MAX);
    for (size = 0; size < row_count; ++size) rows[size] = size;
  }
};

// The nonzero rows of each channel in `i_range`.
class RowLists {
 public:
  RowLists(ChannelMajorView view, Range i_range, Index row_count, Scratch& scratch)
      : i_range_(i_range), lists_(scratch.allocate<RowList>(i_range.size)) {
    std::uint16_t* const storage =
        scratch.allocate<std::uint16_t>(i_range.size * RowList::get_capacity(row_count));
    for (Index n = 0; n < i_range.size; ++n) {
      lists_[n].rows = storage + n * RowList::get_capacity(row_count);
      lists_[n].find_nonzeros(view[i_range.start + n], row_count);
    }
  }

  RowList operator[](Index i) const {
    assert(i_range_.start <= i && i < i_range_.end());
    return lists_[i - i_range_.start];
  }

 private:
  const Range i_range_;
  RowList* const lists_;
};

// A [row][channel] copy of a ChannelMajorView, followed by one row of zeros. Each row is padded with at least
// one vector of zeros.
class RowMajorBuffer {
 public:
  const Index stride;

  RowMajorBuffer(ChannelMajorView view, Index channel_count, Index row_count, Scratch& scratch)
      : stride(get_padded_stride(channel_count + kLanes)),
        channel_count_(channel_count),
        row_count_(row_count),
        data_(scratch.allocate((row_count + 1) * stride)) {
    for (Index row = 0; row < row_count; ++row) store((*this)[row] + channel_count, Vec{});
    std::memset((*this)[row_count], 0, stride * sizeof(float));
    transpose(view.data, view.stride, channel_count, row_count, data_, stride);
  }

  void copy_to(ChannelMajorView view) const {
    transpose(data_, stride, row_count_, channel_count_, view.data, view.stride);
  }
  void pack_bf16() const {
    for (Index row = 0; row < row_count_; ++row) pack_bf16_along_row((*this)[row], channel_count_);
  }
  float* operator[](Index row) const {
    assert(0 <= row && row <= row_count_);
    return data_ + row * stride;
  }

 private:
  const Index channel_count_, row_count_;
  float* const data_;
};

}  // namespace
