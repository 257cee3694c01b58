// From weights to codes. kernels/rounding.py defines it. Each lane tries one of a group's candidate scales.
#pragma once

#include <cmath>

#include "context.h"
#include "ops/vector.h"

namespace firstlight {
namespace {

constexpr int kCandidates = 16;

FL_INLINE Floats nearest_codes(Floats x, float middle) {
  constexpr float kShifter = 0x1.8p23f;
  const Floats low = max(x, splat(-middle));  // and so for NaN
  return (low < middle - 1 ? low : splat(middle - 1)) + kShifter - kShifter;
}

inline void round_group(const float* x, int64_t count, float middle, uint8_t* codes, Half* scale) {
  float peak = 0, energy = 0;
  for (int64_t i = 0; i < count; ++i) {
    peak = std::abs(x[i]) > std::abs(peak) ? x[i] : peak;
    energy += x[i] * x[i];
  }
  float best = energy * 0, least = kInfinity;  // NaN, if any weight is not finite
  for (int first = 0; first < kCandidates && std::isfinite(energy); first += kLanes) {
    const Floats tried = __builtin_convertvector(lane_numbers() + first, Floats);
    const Floats factors = (middle - 1 + tried / 8) / -peak;
    Floats errors{}, matches{}, squares{};
    for (int64_t i = 0; i < count; ++i) {
      const Floats importance = splat(x[i] * x[i] + energy / (4 * count)), scaled = factors * x[i];
      const Floats levels = nearest_codes(scaled, middle), misses = scaled - levels, weighted = importance * levels;
      errors = fma(importance * misses, misses, errors);
      matches = fma(weighted, misses, matches);
      squares = fma(weighted, levels, squares);
    }
    const Floats stretch = matches / squares, fitted = (1 + stretch) / factors;
    errors = (errors - stretch * matches) / (factors * factors);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (errors[lane] < least) best = fitted[lane], least = errors[lane];
    }
  }
  Half narrow[kLanes];
  store(narrow, splat(best));
  *scale = narrow[0];
  const Floats factor = 1 / load(narrow);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats levels = nearest_codes(load_up_to(x + i, count - i) * factor, middle);
    const Ints whole = __builtin_convertvector(levels + middle, Ints);
    for (int lane = 0; lane < kLanes && i + lane < count; ++lane) codes[i + lane] = whole[lane];
  }
}

inline void round_weights(Context& context, const RoundWeights& op, int64_t rows) {
  const int64_t groups = ceil_div(op.inputs, op.group_size);
  context.pool.for_each(rows, 8, [&](int64_t row, int) {
    for (int64_t g = 0, k = 0; g < groups; ++g, k += op.group_size) {
      round_group(op.values[row] + k, std::min(op.group_size, op.inputs - k), op.middle, op.codes + row * op.inputs + k,
                  static_cast<Half*>(op.scales) + row * groups + g);
    }
  });
}

}  // namespace
}  // namespace firstlight
