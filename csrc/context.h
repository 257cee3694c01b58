// What the operations share: threads and scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "api.h"
#include "thread_pool.h"

namespace firstlight {

// Memory that grows to the largest size asked of it. Asking again loses the contents.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > capacity_ || kIsWatched) {
      const size_t capacity = kIsWatched ? bytes : bytes + bytes / 2;
      memory_.reset(::operator new(capacity, kAlignment));
      capacity_ = capacity;
    }
    return static_cast<T*>(memory_.get());
  }

 private:
#ifdef __SANITIZE_ADDRESS__  // spare room would hide an overrun from it, and reuse a stale pointer
  static constexpr bool kIsWatched = true;
#else
  static constexpr bool kIsWatched = false;
#endif
  static constexpr std::align_val_t kAlignment{64};

  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<void, Free> memory_;
  size_t capacity_ = 0;
};

constexpr int kPrefetchBytes = 1024;  // ahead of the weights in use: 4 to 20% on Zen 5

// What a tile fetches while it reads a panel.
struct Prefetch {
  int64_t ahead = kPrefetchBytes;  // bytes from the panel's start
  int64_t share = 1 << 16;         // of the panel's size, in 65,536ths
};

// A tile's worth of rows, times a few adjacent panels of a matrix.
struct PackedProduct {
  Rows x;
  int64_t rows;
  int64_t depth;
  const char* panels;
  int64_t panel_bytes;
  int64_t count;
  Rows out;
  Prefetch prefetch{};
};

// A block of rounded rows, times a few adjacent panels of a matrix; see ops/integer.h.
struct IntegerProduct {
  const Matrix& matrix;
  const uint8_t* rounded;
  int64_t rows;
  int64_t first_panel;
  int64_t panels;
  const float* bias;
  Rows out;
};

struct IntegerKernels {
  // Rounds one of a block's rows. `spare` has room for the inputs and a group more.
  void (*round)(const Matrix&, const float* x, int64_t row, int64_t rows, float* spare, uint8_t* rounded);
  void (*multiply)(const IntegerProduct&);
};

using MultiplyPacked = void (*)(const PackedProduct&);
using RunCall = void (*)(Context&, const Call&, int64_t rows);

class Context {
 public:
  Context(RunCall run, MultiplyPacked bfloat_dot, const IntegerKernels* vnni, int threads, bool fast_subnormals)
      : run(run), bfloat_dot(bfloat_dot), vnni(vnni), fast_subnormals(fast_subnormals), pool(threads) {}

  const RunCall run;
  const MultiplyPacked bfloat_dot;   // if not null, multiplies bfloat16 weights by inputs rounded to bfloat16
  const IntegerKernels* const vnni;  // if not null, gives the bits of the rung's own sooner
  const bool fast_subnormals;
  ThreadPool pool;
  // Sized by the calling thread before a parallel loop, so that the loop allocates nothing.
  Scratch tasks, shared, per_thread;
  // For an operation made of several stages, which may themselves use the three above.
  Scratch jobs, indices, between;
};

}  // namespace firstlight
