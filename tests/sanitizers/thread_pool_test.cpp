// Strains csrc/thread_pool.cpp. It runs the case that its argument names; test_thread_pool.py builds it.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

// Called once a thread has sized a chunk, and before it tries to take it. The pool is compiled with this pause in it,
// so that a case can stop a thread where the system does only by rare chance.
static void (*before_claim)() = [] {};
#define compare_exchange_weak(seen, left) compare_exchange_strong(seen, (before_claim(), left))
#include "thread_pool.cpp"
#undef compare_exchange_weak

#define CHECK(condition) ((condition) ? void() : fail(#condition, __LINE__))

namespace firstlight {
namespace {

using namespace std::chrono_literals;

void fail(const char* condition, int line) {
  std::fprintf(stderr, "line %d: not true: %s\n", line, condition);
  std::_Exit(1);
}

// It orders no other memory, so it hides from ThreadSanitizer no ordering that the pool lacks.
class Counter {
 public:
  operator int64_t() const { return value_.load(std::memory_order_relaxed); }
  void operator=(int64_t value) { value_.store(value, std::memory_order_relaxed); }
  void operator+=(int64_t more) { value_.fetch_add(more, std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> value_{0};
};

template <class Condition>
bool comes_true(const Condition& condition, std::chrono::milliseconds patience = 60s) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(50us);
  }
  return true;
}

// The pool may miss a thread that is just falling asleep, so a case that needs a worker gets several loops.
template <class Attempt>
bool happens_in_some_loop(const Attempt& attempt) {
  for (int i = 0; i < 100; ++i) {
    if (attempt()) return true;
  }
  return false;
}

int more_than_the_cores() { return 4 * std::clamp<int>(std::thread::hardware_concurrency(), 1, 16) + 1; }

// Everything here is plain memory of the exact size that lives for one loop, as the kernels' scratch may.
void check_loop(ThreadPool& pool, int64_t count, int64_t max_chunk) {
  const std::vector<int64_t> inputs(count, max_chunk);
  std::vector<int64_t> outputs(count), by_thread(pool.size());
  const std::thread::id caller = std::this_thread::get_id();
  pool.for_ranges(count, max_chunk, [&](int64_t begin, int64_t end, int thread) {
    CHECK(0 <= begin && begin < end && end <= count && end - begin <= max_chunk);
    CHECK((thread == 0) == (std::this_thread::get_id() == caller));
    by_thread.at(thread) += end - begin;
    for (int64_t i = begin; i < end; ++i) outputs[i] += inputs[i];
  });
  CHECK(outputs == inputs);
  for (const int64_t done : by_thread) count -= done;
  CHECK(count == 0);
}

void every_index_is_done_once() {
  for (const int threads : {1, 2, 3, 7}) {
    ThreadPool pool(threads);
    for (int64_t count = 0; count < 70; ++count) {
      for (const int64_t size : {1, 2, 3, 16, 1000}) {
        check_loop(pool, count, size);
        std::vector<int> visits(count);
        pool.for_each(count, size, [&](int64_t index, int) { ++visits.at(index); });
        CHECK(visits == std::vector<int>(count, 1));
      }
    }
  }
}

void the_longest_loop_is_covered() {
  constexpr int64_t kCount = (int64_t{1} << 32) - 1;
  ThreadPool pool(3);
  std::mutex mutex;
  std::map<int64_t, int64_t> ranges;
  pool.for_ranges(kCount, kCount, [&](int64_t begin, int64_t end, int) {
    const std::lock_guard lock(mutex);
    CHECK(ranges.emplace(begin, end).second);
  });
  int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    CHECK(begin == covered);
    covered = end;
  }
  CHECK(covered == kCount);
}

// Every thread must take part, and none goes on before all have.
bool all_start_at_their_own_run(ThreadPool& pool) {
  constexpr int64_t kRun = 10;
  std::vector<int64_t> firsts(pool.size(), -1);
  Counter started;
  pool.for_ranges(kRun * pool.size(), 1, [&](int64_t begin, int64_t, int thread) {
    if (firsts[thread] >= 0) return;
    firsts[thread] = begin;
    started += 1;
    comes_true([&] { return started == pool.size(); }, 200ms);
  });
  for (int thread = 0; thread < pool.size(); ++thread) {
    if (firsts[thread] != kRun * thread) return false;
  }
  return true;
}

void idle_threads_sleep_and_wake_to_their_own_runs() {
  ThreadPool pool(4);
  const auto uses_no_core = [] {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(20ms);
    return std::clock() - before < CLOCKS_PER_SEC / 1000;
  };
  for (int round = 0; round < 5; ++round) {
    CHECK(comes_true(uses_no_core));
    CHECK(happens_in_some_loop([&] { return all_start_at_their_own_run(pool); }));
  }
}

void a_stuck_thread_holds_up_only_its_chunk() {
  constexpr int64_t kCount = 300, kChunk = 4;
  ThreadPool pool(3);
  for (const int stuck : {0, 1, 2}) {
    CHECK(happens_in_some_loop([&] {
      Counter done, held;
      pool.for_ranges(kCount, kChunk, [&](int64_t begin, int64_t end, int thread) {
        if (thread == stuck) {
          held += end - begin;
          CHECK(comes_true([&] { return done + held == kCount; }));
        } else {
          if (done == 0) comes_true([&] { return held > 0; }, 200ms);
          done += end - begin;
        }
      });
      CHECK(held <= kChunk);
      return held > 0;
    }));
  }
}

// The worker sizes a chunk in one loop and stalls. The next loop deals it the same run, so its claim succeeds.
void a_stalled_claim_keeps_to_the_next_loops_limit() {
  static const std::thread::id caller = std::this_thread::get_id();
  static Counter stalls, claims;
  before_claim = [] {
    if (std::this_thread::get_id() == caller) return;
    claims += 1;
    CHECK(comes_true([] { return !stalls; }));
  };
  CHECK(happens_in_some_loop([] {
    claims = 0, stalls = true;
    ThreadPool pool(2);
    pool.for_ranges(32, 16, [&](int64_t begin, int64_t, int) {
      if (begin == 0) comes_true([] { return claims > 0; }, 200ms);
    });
    const bool stalled = claims == 1;
    Counter claims_until_served;
    pool.for_ranges(32, 1, [&](int64_t begin, int64_t end, int thread) {
      CHECK(end - begin == 1);
      if (thread == 1 && !claims_until_served) claims_until_served = +claims;
      if (begin > 0) return;
      stalls = false;
      comes_true([&] { return claims_until_served > 0; }, 200ms);
    });
    return stalled && claims_until_served == 1;
  }));
}

// Few lengths, so that stale claims often fit, and gaps about as long as a thread stays awake.
void a_crowd_that_stalls_and_dozes_loses_nothing() {
  before_claim = [] {
    thread_local std::minstd_rand random(std::hash<std::thread::id>{}(std::this_thread::get_id()));
    if (random() % 8 == 0) std::this_thread::yield();
    if (random() % 64 == 0) std::this_thread::sleep_for(20us);
  };
  std::minstd_rand random(1);
  for (const int threads : {2, 3, more_than_the_cores()}) {
    ThreadPool pool(threads);
    for (int loop = 0; loop < 2000; ++loop) {
      const int64_t counts[] = {2, threads, 16 * threads}, limits[] = {1, 3, 16};
      check_loop(pool, counts[random() % 3], limits[random() % 3]);
      if (random() % 40 == 0) std::this_thread::sleep_for(kSpinBeforeSleep * (80 + random() % 40) / 100);
    }
  }
}

void a_pool_may_close_at_any_moment() {
  for (int round = 0; round < 120; ++round) {
    ThreadPool pool(round % 5 ? 3 : more_than_the_cores());
    if (round % 2) check_loop(pool, 40, 2);
    std::this_thread::sleep_for(kSpinBeforeSleep * (round % 3 * (40 + round % 20)) / 100);
  }
}

void callers_may_take_turns() {
  ThreadPool pool(3);
  for (int turn = 0; turn < 50; ++turn) std::thread([&] { check_loop(pool, 50, 3); }).join();
}

#define CASE(name) {#name, name}
const std::map<std::string, void (*)()> kCases{
    CASE(every_index_is_done_once),
    CASE(the_longest_loop_is_covered),
    CASE(idle_threads_sleep_and_wake_to_their_own_runs),
    CASE(a_stuck_thread_holds_up_only_its_chunk),
    CASE(a_stalled_claim_keeps_to_the_next_loops_limit),
    CASE(a_crowd_that_stalls_and_dozes_loses_nothing),
    CASE(a_pool_may_close_at_any_moment),
    CASE(callers_may_take_turns),
};

}  // namespace
}  // namespace firstlight

int main(int, char** arguments) { firstlight::kCases.at(arguments[1])(); }
