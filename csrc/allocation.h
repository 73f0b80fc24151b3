// Heap buffers and per-thread scratch memory.
#pragma once

#include <new>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "sizes.h"

namespace {

// Requests huge pages for a large buffer that is about to be written for the first time. Faulting it in 4 KB
// at a time can take as long as a narrow layer's arithmetic.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePageBytes = 2 << 20;
  const Index address = reinterpret_cast<Index>(data);
  const Index start = round_up(address, kHugePageBytes),
              end = (address + bytes) / kHugePageBytes * kHugePageBytes;
  if (data && start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

// An uninitialized heap array, aligned to a cache line.
template <class Element = float>
class Buffer {
 public:
  explicit Buffer(Index size)
      : data_(static_cast<Element*>(operator new(size * sizeof(Element), kAlignment))) {
    advise_huge_pages(data_, size * sizeof(Element));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, kAlignment); }
  operator Element*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  Element* data_;
};

// One thread's scratch buffers, reused from task to task.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() {
    for (Slot& slot : slots_) delete slot.buffer;
  }

  void* reserve(int slot_index, Index bytes) {
    assert(0 <= slot_index && slot_index < kSlotCount && bytes >= 0);
    Slot& slot = slots_[slot_index];
    if (!slot.buffer || slot.bytes < bytes) {
      delete std::exchange(slot.buffer, nullptr);
      slot = {new Buffer<char>(bytes), bytes};
    }
    return *slot.buffer;
  }

 private:
  struct Slot {
    Buffer<char>* buffer = nullptr;
    Index bytes = 0;
  };
  static constexpr int kSlotCount = 24;
  Slot slots_[kSlotCount];
};

// A stack allocator over an Arena. A function that takes it by value frees its allocations on return.
class Scratch {
 public:
  explicit Scratch(Arena& arena) : arena_(&arena) {}

  template <class Element = float>
  Element* allocate(Index size) {
    return static_cast<Element*>(arena_->reserve(next_slot_++, size * sizeof(Element)));
  }

 private:
  Arena* arena_;
  int next_slot_ = 0;
};

}  // namespace
