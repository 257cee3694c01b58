// The pieces of a softmax over scores that are in units of log 2.
#pragma once

#include "ops/vector.h"

namespace firstlight {
namespace {

// 2^x for x < 127, within 3e-7 relative, at half the cost of `exp`. NaN stays NaN. It stops at 2^-64, which no sum of
// weights notices, and which keeps slow denormals out of the products that follow.
FL_INLINE Floats weight_of(Floats x) {
  x = max(splat(-64.0f), x);
  const Floats shifter = splat(0x1.8p23f + 127);  // adding it leaves a rounded, biased exponent in the low bits
  const Floats shifted = x + shifter;
  const Floats r = x - (shifted - shifter);
  Floats series = splat(1.32647273e-3f);
  for (const float term : {9.67151299e-3f, 5.55073358e-2f, 0.240222424f, 0.693147004f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return series * bits_as<Floats>(bits_as<Words>(shifted) << 23);
}

// Of whole vectors of scores. It passes over NaN.
FL_INLINE float highest_score(const float* scores, int64_t count) {
  Floats peaks = splat(-kInfinity);
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(load(scores + i), peaks);
  const auto higher = [](auto a, auto b) { return a > b ? a : b; };
  return fold(fold_to_four<float>(peaks, higher), higher);
}

// Turns whole vectors of scores into weights, and returns their sums by lane.
FL_INLINE Floats weigh_scores(float* scores, int64_t count, float highest) {
  Floats mass{};
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = weight_of(load(scores + i) - highest);
    store(scores + i, weights);
    mass += weights;
  }
  return mass;
}

// A softmax in progress. For each query: its weighted values, the sums of its weights by lane, and the score that
// has a weight of 1.
struct Partials {
  float* data;
  int64_t width;  // of the values, in whole vectors

  static constexpr int64_t floats_per_query(int64_t width) { return width + std::max(16, 2 * kLanes); }
  Rows values() const { return {data, floats_per_query(width)}; }
  float* masses(int64_t q) const { return values()[q] + width; }
  float& level(int64_t q) const { return masses(q)[kLanes]; }
  Partials from(int64_t q) const { return {values()[q], width}; }

  void clear(int64_t queries) const {
    std::fill_n(data, queries * values().stride, 0.0f);
    for (int64_t q = 0; q < queries; ++q) level(q) = -kInfinity;
  }

  void raise_level(int64_t q, float score) const {
    const Floats share = weight_of(splat(level(q) - score));
    float* const sums = values()[q];
    for (int64_t d = 0, end = width + kLanes; d < end; d += kLanes) store(sums + d, load(sums + d) * share);
    level(q) = score;
  }

  void copy(int64_t q, const Partials& other) const { std::copy_n(other.values()[q], values().stride, values()[q]); }

  void merge(int64_t q, const Partials& other) const {
    if (other.level(q) > level(q)) raise_level(q, other.level(q));
    const Floats share = weight_of(splat(other.level(q) - level(q)));
    float* const sums = values()[q];
    const float* const more = other.values()[q];
    for (int64_t d = 0, end = width + kLanes; d < end; d += kLanes) {
      store(sums + d, fma(load(more + d), share, load(sums + d)));
    }
  }
};

}  // namespace
}  // namespace firstlight
