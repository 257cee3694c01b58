#include "select.h"

#include <algorithm>
#include <cmath>

namespace firstlight {
namespace {

struct MoreLikely {
  const float* logits;
  bool operator()(int32_t a, int32_t b) const {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  }
};

constexpr int64_t kRun = 32;

// The start of the first run from `id` on that may hold a value above `bar`. Few do, and the test of
// a whole run is vectorised.
int64_t next_run_above(const float* values, int64_t id, int64_t count, float bar) {
  for (; id + kRun <= count; id += kRun) {
    int32_t above = 0;
#pragma GCC unroll 1  // unrolled first, it would stay scalar
    for (int i = 0; i < kRun; ++i) above += values[id + i] > bar;
    if (above) break;
  }
  return id;
}

// Leaves the k best ids at the start of `ids`, the worst of them last. Candidates gather until
// there are 2k and are then cut back to k, which raises the bar that most logits fail at once.
void partition_top(const float* logits, int64_t vocab, int64_t k, int32_t* ids) {
  int64_t count = 0;
  const auto cut = [&] {
    std::nth_element(ids, ids + k - 1, ids + count, MoreLikely{logits});
    count = k;
    return logits[ids[k - 1]];
  };
  for (; count < k; ++count) ids[count] = static_cast<int32_t>(count);
  float bar = cut();
  for (int64_t id = k; (id = next_run_above(logits, id, vocab, bar)) < vocab;) {
    for (const int64_t end = std::min(vocab, id + kRun); id < end; ++id) {
      if (logits[id] <= bar) continue;
      ids[count++] = static_cast<int32_t>(id);
      if (count == 2 * k) bar = cut();
    }
  }
  cut();
}

// Sorts the candidates' weight into bands of logits, from `peak` to `depth` below it, and keeps the
// candidates of the band in which it reaches `missing`. Takes the bands above that off `missing`.
int32_t* keep_crossing_band(const float* logits, const float* weights, float peak, float depth,
                            double& missing, int32_t* begin, int32_t* end) {
  constexpr int kBands = 2048;
  const float scale = kBands / depth;
  const auto band_of = [&](int32_t id) { return std::min(static_cast<int>((peak - logits[id]) * scale), kBands - 1); };
  double bands[kBands] = {};
  for (const int32_t* id = begin; id < end; ++id) bands[band_of(*id)] += weights[*id];
  int last = kBands - 1;
  while (bands[last] == 0) --last;
  int band = 0;
  for (; band < last && bands[band] < missing; ++band) missing -= bands[band];
  return std::remove_if(begin, end, [&](int32_t id) { return band_of(id) != band; });
}

}  // namespace

void find_top(const float* logits, int64_t vocab, int64_t k, int32_t* ids) {
  if (k == 0) return;
  partition_top(logits, vocab, k, ids);
  std::sort(ids, ids + k, MoreLikely{logits});
}

float kth_largest(const float* logits, int64_t vocab, int64_t k, int32_t* ids) {
  partition_top(logits, vocab, k, ids);
  return logits[ids[k - 1]];
}

float nucleus_floor(const float* logits, const float* weights, int64_t vocab, float peak,
                    double total, double share, int32_t* ids) {
  // Tokens this light cannot together weigh as much as what the nucleus leaves out.
  const float negligible = static_cast<float>(0.5 * (1 - share) * total / vocab);
  int32_t* begin = ids;
  int32_t* end = ids;
  for (int64_t id = 0; (id = next_run_above(weights, id, vocab, negligible)) < vocab;) {
    for (const int64_t stop = std::min(vocab, id + kRun); id < stop; ++id) {
      *end = static_cast<int32_t>(id);
      end += weights[id] > negligible;
    }
  }
  double missing = share * total;
  end = keep_crossing_band(logits, weights, peak, -std::log(negligible), missing, begin, end);
  while (end - begin > 1) {  // keep the half that holds the crossing token
    int32_t* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, MoreLikely{logits});
    double upper = 0;
    for (const int32_t* id = begin; id < middle; ++id) upper += weights[*id];
    if (upper >= missing) {
      end = middle;
    } else {
      missing -= upper;
      begin = middle;
    }
  }
  return logits[*begin];
}

}  // namespace firstlight
