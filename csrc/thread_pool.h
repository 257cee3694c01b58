#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace firstlight {

// Each thread is dealt one run of a loop, which it works through from the front, so its reads stay one stream. Then it
// takes from the backs of the others' runs, so a slow or descheduled thread holds up only the chunk that it has.
// Threads spin between the loops of a step, and sleep when idle.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller counts as one
  ~ThreadPool();

  int size() const { return size_; }

  // Calls body(begin, end, thread) on ranges that cover [0, count), each of at most max_chunk. Under 2^32 in all.
  template <class Body>
  void for_ranges(int64_t count, int64_t max_chunk, const Body& body) {
    run(count, max_chunk, &body, [](const void* erased, int64_t begin, int64_t end, int thread) {
      (*static_cast<const Body*>(erased))(begin, end, thread);
    });
  }

  // Calls body(index, thread) for each index. `grain` indices are worth handing to another thread.
  template <class Body>
  void for_each(int64_t count, int64_t grain, const Body& body) {
    for_ranges((count + grain - 1) / grain, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t i = begin * grain; i < end * grain && i < count; ++i) body(i, thread);
    });
  }

 private:
  using Invoke = void (*)(const void* body, int64_t begin, int64_t end, int thread);

  void run(int64_t count, int64_t max_chunk, const void* body, Invoke invoke);
  void work(int thread);
  void serve(int thread);
  void stop();

  const int size_;
  std::vector<std::thread> workers_;

  struct Range {
    uint32_t begin, end;
  };
  struct alignas(64) Unclaimed {
    std::atomic<uint64_t> packed{0};  // a Range
    std::atomic<int64_t> max_chunk{1};
    bool claim(bool from_front, Range& chunk);
    bool is_empty() const {
      const uint64_t range = packed;
      return static_cast<uint32_t>(range) == range >> 32;
    }
  };

  // The loop in progress. A thread reads the plain fields only after it has claimed a chunk, and
  // the loop cannot end before that chunk does.
  std::vector<Unclaimed> runs_;
  alignas(64) const void* body_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};

  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace firstlight
