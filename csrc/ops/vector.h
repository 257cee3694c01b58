// Arithmetic on Floats, written once for every instruction set.
#pragma once

#include <algorithm>
#include <limits>

#include "api.h"
#include "ops/types.h"

namespace firstlight {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The rows that are worth handing to another thread, in an operation that does little to each element.
constexpr int64_t rows_per_task(int64_t width) { return std::max<int64_t>(8, 4096 / width); }

FL_INLINE Floats splat(float x) { return x - Floats{}; }

#ifndef FL_HAS_FMA_IN_PLACE
FL_INLINE Floats fma_in_place(Floats a, Floats b, Floats sum) { return fma(a, b, sum); }
#endif

// Not by memcpy, which GCC 12 turns into moves of integers that send a tile's sums through the stack.
FL_INLINE Floats load(const float* p) { return *reinterpret_cast<const FloatsAnywhere*>(p); }
FL_INLINE Floats load(const Half* p) { return from_halves(read_as<Shorts>(p)); }
FL_INLINE Floats load(const Bfloat* p) { return bits_as<Floats>(widen(read_as<Shorts>(p)) << 16); }

FL_INLINE void store(float* p, Floats x) { *reinterpret_cast<FloatsAnywhere*>(p) = x; }
FL_INLINE void store(Half* p, Floats x) {
  const Shorts halves = to_halves(x);
  std::memcpy(p, &halves, sizeof halves);
}
FL_INLINE void store(Bfloat* p, Floats x) {
  const Words bits = bits_as<Words>(x);
  const Words rounded = x == x ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000;
  const Shorts narrow = __builtin_convertvector(rounded >> 16, Shorts);
  std::memcpy(p, &narrow, sizeof narrow);
}

FL_COLD Floats load_tail(const float* p, int64_t count, float fill) {
  Floats x = splat(fill);
  std::memcpy(&x, p, count * sizeof(float));
  return x;
}

FL_COLD void store_tail(float* p, int64_t count, Floats x) { std::memcpy(p, &x, count * sizeof(float)); }

// The first `count` elements, or a whole vector if there are more. A loop's tail goes through
// these, and so through the same arithmetic as its body.
FL_INLINE Floats load_up_to(const float* p, int64_t count, float fill = 0) {
  return count >= kLanes ? load(p) : load_tail(p, count, fill);
}

FL_INLINE void store_up_to(float* p, int64_t count, Floats x) {
  count >= kLanes ? store(p, x) : store_tail(p, count, x);
}

FL_INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_as<Ints>(numbers);
}

FL_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

FL_INLINE float sum_lanes(Floats x) {
  float total = x[0];
  for (int lane = 1; lane < kLanes; ++lane) total += x[lane];
  return total;
}

FL_INLINE float max_lanes(Floats x) {
  float most = x[0];
  for (int lane = 1; lane < kLanes; ++lane) most = x[lane] > most ? x[lane] : most;
  return most;
}

// Combines the lanes that are a multiple of 4 apart.
template <class T, class Vector, class Combine>
FL_INLINE auto fold_to_four(Vector x, const Combine& combine) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  Four four{x[0], x[1], x[2], x[3]};
#pragma GCC unroll 4
  for (int i = 4; i < kLanes; i += 4) four = combine(four, Four{x[i], x[i + 1], x[i + 2], x[i + 3]});
  return four;
}

template <class Four, class Combine>
FL_INLINE auto fold(Four x, const Combine& combine) {
  x = combine(x, Four{x[2], x[3], x[0], x[1]});
  return combine(x, Four{x[1], x[0], x[3], x[2]})[0];
}

// NaN is the largest.
FL_INLINE float largest_magnitude(const float* x, int64_t count) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints most{};
  for (int64_t i = 0; i < count; i += kLanes) {
    most = larger(bits_as<Ints>(load_up_to(x + i, count - i)) & 0x7fffffff, most);
  }
  return bits_as<float>(fold(fold_to_four<int32_t>(most, larger), larger));
}

// Within 2e-7 relative. NaN stays NaN. Below e^-64 the result is 0, which keeps slow denormals
// out of the products that follow; above e^88 it is infinite.
FL_INLINE Floats exp(Floats x) {
  const Floats shifter = splat(0x1.8p23f);  // adding it rounds to an integer in the low bits
  const Floats shifted = fma(x, splat(1.44269504f), shifter);
  const Floats n = shifted - shifter;
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  const Floats power_of_two = bits_as<Floats>((bits_as<Words>(shifted) + 127) << 23);
  return x < -64.0f ? Floats{} : x > 88.0f ? splat(kInfinity) : series * power_of_two;
}

FL_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
FL_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

// out[i] = function(inputs[i]...), a vector at a time. `out` may be one of the inputs.
template <class Function, class... Input>
FL_INLINE void map(float* out, int64_t count, const Function& function, const Input*... inputs) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_up_to(out + i, count - i, function(load_up_to(inputs + i, count - i)...));
  }
}

constexpr int64_t size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// Calls body with a value of the C++ type that `dtype` names.
template <class Body>
FL_INLINE void with_type(Dtype dtype, const Body& body) {
  if (dtype == kFloat16) return body(Half{});
  return dtype == kBfloat16 ? body(Bfloat{}) : body(float{});
}

}  // namespace
}  // namespace firstlight
