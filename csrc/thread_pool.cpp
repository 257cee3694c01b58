#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace firstlight {
namespace {

// Longer than the gap between two steps, so a busy engine never pays for a wake-up.
constexpr std::chrono::microseconds kSpinBeforeSleep{2000};
// Some microseconds. After that a waiting thread offers its core to others, such as the front.
constexpr int kSpinsPerYield = 256;

template <class Ready>
bool spin_until(const Ready& ready) {
  for (int i = 0; i < kSpinsPerYield; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` takes no time on a core with one thread
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : size_(threads), runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, int64_t max_chunk, const void* body, Invoke invoke) {
  if (count == 1) return invoke(body, 0, 1, 0);
  body_ = body;
  invoke_ = invoke;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto start_of = [&](int thread) -> uint64_t { return (count * thread + size_ - 1) / size_; };
  for (int thread = size_ - 1; thread >= 0; --thread) {
    if (start_of(thread) == start_of(thread + 1)) continue;
    runs_[thread].max_chunk.store(max_chunk, std::memory_order_relaxed);
    runs_[thread].packed.store(start_of(thread) | start_of(thread + 1) << 32, std::memory_order_release);
  }
  // A thread that falls asleep just now may be missed. Its run is then taken by the others.
  if (sleepers_.load(std::memory_order_relaxed) > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([&] { return unfinished_ == 0; })) {
  }
}

// About half of what is left. An even count fills wider tiles.
bool ThreadPool::Unclaimed::claim(bool from_front, Range& chunk) {
  uint64_t seen = packed, left;
  do {
    const uint32_t begin = seen, end = seen >> 32;
    if (begin == end) return false;
    const uint32_t size = std::min<int64_t>(std::max(1u, (end - begin) / 4 * 2), max_chunk);
    chunk = from_front ? Range{begin, begin + size} : Range{end - size, end};
    left = from_front ? seen + size : seen - (uint64_t{size} << 32);
  } while (!packed.compare_exchange_weak(seen, left));
  return true;
}

void ThreadPool::work(int thread) {
  int64_t done = 0;
  for (int i = 0; i < size_; ++i) {
    Unclaimed& run = runs_[(thread + i) % size_];
    for (Range chunk; run.claim(i == 0, chunk); done += chunk.end - chunk.begin) {
      // A thread that stalls in a claim may finish it in a later loop, having sized it by the earlier one's limit.
      const int64_t most = run.max_chunk.load(std::memory_order_relaxed), end = chunk.end;
      for (int64_t at = chunk.begin; at < end; at += most) invoke_(body_, at, std::min(at + most, end), thread);
    }
  }
  if (done) unfinished_ -= done;
}

void ThreadPool::serve(int thread) {
  const auto wanted = [&] { return !runs_[thread].is_empty() || stopping_; };
  while (!stopping_) {
    work(thread);
    const auto bedtime = std::chrono::steady_clock::now() + kSpinBeforeSleep;
    while (!spin_until(wanted)) {
      if (std::chrono::steady_clock::now() < bedtime) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      // One wait, not a loop: even if this loop is over by the time we wake, the next is near.
      if (!wanted()) wake_.wait(lock);
      --sleepers_;
      break;
    }
  }
}

}  // namespace firstlight
