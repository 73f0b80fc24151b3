// Runs tasks on PyTorch's thread pool.
#pragma once

#include <atomic>
#include <new>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "allocation.h"

namespace {

// Weight decay leaves many weights denormal, and arithmetic on those is many times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read_flags()) { write_flags(saved_ | kFlags); }
  ~FlushDenormals() { write_flags(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr Index kFlags = 0x8040;  // FTZ and DAZ
  static Index read_flags() { return _mm_getcsr(); }
  static void write_flags(Index flags) { _mm_setcsr(flags); }
#elif defined(__aarch64__)
  static constexpr Index kFlags = 1 << 24;  // FZ
  static Index read_flags() {
    Index flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write_flags(Index flags) { asm volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }
#else
  static constexpr Index kFlags = 0;
  static Index read_flags() { return 0; }
  static void write_flags(Index) {}
#endif
  Index saved_;
};

// Limits the thread count, so that each thread's part of `multiply_adds` outweighs its wake-up latency.
Threads limit_threads(const Threads& threads, double multiply_adds) {
  constexpr double kMinMultiplyAddsPerThread = 300'000;
  const double useful_threads = multiply_adds / kMinMultiplyAddsPerThread;
  return {threads.parallel_for,
          useful_threads < threads.count ? max(1, Index(useful_threads)) : threads.count};
}

// Calls `run(task, Scratch)` for each task in [0, task_count). Tasks are scheduled dynamically, so no result
// may depend on the executing thread. Throws std::bad_alloc on the calling thread if a task did.
template <class Run>
void run_tasks(const Threads& threads, Index task_count, Run run) {
  struct SharedState {
    Run& run;
    const Index task_count;
    std::atomic<Index> next_task{0};
    std::atomic<bool> failed{false};
  } state{run, task_count};
  const RangeFunction run_worker = [](Index, Index, void* context) {
    SharedState& state = *static_cast<SharedState*>(context);
    const FlushDenormals flush;
    try {
      Arena arena;
      for (Index task; (task = state.next_task.fetch_add(1, std::memory_order_relaxed)) < state.task_count;) {
        state.run(task, Scratch(arena));
      }
    } catch (const std::bad_alloc&) {
      state.failed = true;
    }
  };
  const Index worker_count = min(threads.count, task_count);
  if (worker_count > 1) threads.parallel_for(0, worker_count, 1, run_worker, &state);
  // Runs a single worker inline. This is also the fallback if PyTorch could not start its threads.
  if (!state.failed && state.next_task < task_count) run_worker(0, 1, &state);
  if (state.failed) throw std::bad_alloc();
}

}  // namespace
