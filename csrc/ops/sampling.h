// Drawing a token from a row of logits, and scoring a given one.
#pragma once

#include <cmath>

#include "context.h"
#include "ops/vector.h"
#include "select.h"

namespace firstlight {
namespace {

// Weights are summed in float32 within a stretch and in float64 across stretches.
constexpr int64_t kStretch = 256;

// The largest logit; NaN if any is NaN.
inline float find_peak(const float* logits, int64_t vocab) {
  Floats peaks = splat(-kInfinity);
  Ints broken{};
  for (int64_t i = 0; i < vocab; i += kLanes) {
    const Floats x = load_up_to(logits + i, vocab - i, -kInfinity);
    peaks = max(x, peaks);
    broken |= x != x;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (broken[lane]) return NAN;
  }
  return max_lanes(peaks);
}

// Masks the logits under `floor`.
inline void truncate(float* logits, int64_t vocab, float floor) {
  for (int64_t i = 0; i < vocab; i += kLanes) {
    const Floats x = load_up_to(logits + i, vocab - i);
    store_up_to(logits + i, vocab - i, x < floor ? splat(-kInfinity) : x);
  }
}

// Writes exp(logit - peak) for each token and the running total after each stretch. Returns the total.
inline double weigh(const float* logits, int64_t vocab, float peak, float* weights, double* totals) {
  double total = 0;
  for (int64_t first = 0; first < vocab; first += kStretch) {
    Floats sums{};
    for (int64_t i = first; i < std::min(vocab, first + kStretch); i += kLanes) {
      const Floats weight = exp(load_up_to(logits + i, vocab - i, -kInfinity) - peak);
      store(weights + i, weight);
      sums += weight;
    }
    totals[first / kStretch] = total += sum_lanes(sums);
  }
  return total;
}

// Each thread's room for one row.
class RowScratch {
 public:
  RowScratch(Context& context, int64_t vocab)
      : size_(round_up(vocab, kStretch)),
        weights_(context.per_thread.get<float>(context.pool.size() * size_)),
        ids_(context.shared.get<int32_t>(context.pool.size() * size_)),
        totals_(context.tasks.get<double>(context.pool.size() * size_ / kStretch)) {}

  float* weights(int thread) const { return weights_ + thread * size_; }
  int32_t* ids(int thread) const { return ids_ + thread * size_; }
  double* totals(int thread) const { return totals_ + thread * size_ / kStretch; }

 private:
  int64_t size_;
  float* weights_;
  int32_t* ids_;
  double* totals_;
};

// The token at which the weights, in id order, pass `target`.
inline int32_t pick(const float* weights, const double* totals, int64_t vocab, double target) {
  int64_t stretch = 0;
  while (totals[stretch] <= target && (stretch + 1) * kStretch < vocab) ++stretch;
  double total = stretch ? totals[stretch - 1] : 0;
  int64_t picked = stretch * kStretch;
  for (int64_t id = picked; id < std::min(vocab, (stretch + 1) * kStretch) && total <= target; ++id) {
    if (weights[id] > 0) picked = id;
    total += weights[id];
  }
  return static_cast<int32_t>(picked);
}

inline int32_t draw_token(float* logits, int64_t vocab, const Draw& draw, const RowScratch& scratch, int thread) {
  float peak = find_peak(logits, vocab);
  if (peak == -kInfinity) return kAllMasked;
  if (!std::isfinite(peak)) return kNotFinite;
  if (draw.temperature == 0) return static_cast<int32_t>(std::find(logits, logits + vocab, peak) - logits);

  const float temperature = static_cast<float>(draw.temperature);
  for (int64_t id = 0; id < vocab; ++id) logits[id] /= temperature;
  peak /= temperature;
  if (!std::isfinite(peak)) return kNotFinite;
  if (draw.min_p > 0) truncate(logits, vocab, peak + static_cast<float>(std::log(draw.min_p)));
  if (draw.top_k > 0 && draw.top_k < vocab) {
    truncate(logits, vocab, kth_largest(logits, vocab, static_cast<int64_t>(draw.top_k), scratch.ids(thread)));
  }
  float* weights = scratch.weights(thread);
  double* totals = scratch.totals(thread);
  double total = weigh(logits, vocab, peak, weights, totals);
  if (draw.top_p < 1) {
    truncate(logits, vocab, nucleus_floor(logits, weights, vocab, peak, total, draw.top_p, scratch.ids(thread)));
    total = weigh(logits, vocab, peak, weights, totals);
  }
  return pick(weights, totals, vocab, draw.uniform * total);
}

inline void sample(Context& context, const Sample& op, int64_t rows) {
  const RowScratch scratch(context, op.vocab);
  context.pool.for_each(rows, 1, [&](int64_t row, int thread) {
    op.token_ids[row] = draw_token(op.logits + row * op.vocab, op.vocab, op.draws[row], scratch, thread);
  });
}

inline void score(Context& context, const Score& op, int64_t rows) {
  const RowScratch scratch(context, op.vocab);
  context.pool.for_each(rows, 1, [&](int64_t row, int thread) {
    const float* logits = op.logits + row * op.vocab;
    const float peak = find_peak(logits, op.vocab);
    if (!std::isfinite(peak)) {  // the other results stay as they were
      op.log_totals[row] = NAN;
      return;
    }
    const double total = weigh(logits, op.vocab, peak, scratch.weights(thread), scratch.totals(thread));
    op.log_totals[row] = static_cast<float>(peak + std::log(total));
    const int64_t token = op.token_ids[row];
    int32_t rank = 1;  // among equals the lower id ranks first, as in find_top
    for (int64_t id = 0; id < token; ++id) rank += logits[id] >= logits[token];
    for (int64_t id = token + 1; id < op.vocab; ++id) rank += logits[id] > logits[token];
    op.ranks[row] = rank;
    find_top(logits, op.vocab, op.top, scratch.ids(thread));
    std::copy_n(scratch.ids(thread), op.top, op.top_ids + row * op.top);
  });
}

}  // namespace
}  // namespace firstlight
