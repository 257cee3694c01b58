#include "api.h"

#include <atomic>
#include <exception>
#include <iterator>
#include <new>

#include "context.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace firstlight {

void run_portable(Context&, const Call&, int64_t);
void run_neon(Context&, const Call&, int64_t);
void run_avx2(Context&, const Call&, int64_t);
void run_avx512(Context&, const Call&, int64_t);
void bfloat_dot_avx512(const PackedProduct&);
extern const IntegerKernels integers_avxvnni, integers_avx512vnni, integers_neondot;

namespace {

std::atomic<int64_t> progress{0};

#ifdef __x86_64__
// Every CPU with AVX2 and FMA has F16C. The checks include the kernel's support for the registers.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
#ifdef FIRSTLIGHT_AVX512_STAND_IN
bool has_avx512() { return has_avx2(); }
bool has_avx512vnni() { return has_avx2(); }
bool has_avx512bf16() { return has_avx2(); }
bool has_avxvnni() { return has_avx2(); }
#else
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
bool has_avx512vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
bool has_avx512bf16() { return has_avx512vnni() && __builtin_cpu_supports("avx512bf16"); }
[[maybe_unused]] bool has_avxvnni() {  // few compilers have a name for it
  unsigned features, other;
  return has_avx2() && __get_cpuid_count(7, 1, &features, &other, &other, &other) && features >> 4 & 1;
}
#endif
#endif

#ifdef __aarch64__
bool has_neondot() {
#if defined(__APPLE__)
  int32_t present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

constexpr struct {
  const char* name;
  bool (*runs_here)();
  RunCall run;
  const IntegerKernels* vnni = nullptr;
  MultiplyPacked bfloat_dot = nullptr;
} kRungs[] = {
#ifdef __x86_64__
    {"avx512bf16", has_avx512bf16, run_avx512, &integers_avx512vnni, bfloat_dot_avx512},
    {"avx512vnni", has_avx512vnni, run_avx512, &integers_avx512vnni},
    {"avx512", has_avx512, run_avx512},
#ifdef FIRSTLIGHT_AVXVNNI
    {"avxvnni", has_avxvnni, run_avx2, &integers_avxvnni},
#endif
    {"avx2", has_avx2, run_avx2},
#endif
#ifdef __aarch64__
    {"neondot", has_neondot, run_neon, &integers_neondot},
    {"neon", [] { return true; }, run_neon},
#else
    {"portable", [] { return true; }, run_portable},
#endif
};

}  // namespace

const char* fl_rung_name(int64_t rung) {
  return rung < static_cast<int64_t>(std::size(kRungs)) ? kRungs[rung].name : nullptr;
}

int64_t fl_rung_runs_here(int64_t rung) { return kRungs[rung].runs_here(); }

int64_t fl_subnormals_are_fast() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && !__builtin_cpu_is("amdfam15h");  // Zen, among those with AVX2
#else
  return false;
#endif
}

Context* fl_open(int64_t rung, int64_t threads, int64_t fast_subnormals) {
  try {
    const auto& chosen = kRungs[rung];
    return new Context(chosen.run, chosen.bfloat_dot, chosen.vnni, static_cast<int>(threads), fast_subnormals);
  } catch (const std::exception&) {
    return nullptr;
  }
}

void fl_close(Context* context) { delete context; }

int64_t fl_run(Context* context, const Call* calls, int64_t count, int64_t rows) {
  try {
    for (int64_t i = 0; i < count && rows > 0; ++i) {
      context->run(*context, calls[i], rows);
      progress.fetch_add(1, std::memory_order_relaxed);
    }
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

int64_t fl_progress() { return progress.load(std::memory_order_relaxed); }

}  // namespace firstlight
