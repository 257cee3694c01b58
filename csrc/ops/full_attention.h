// Attention in which every query sees all of a context: an encoder's own, or a decoder's to an encoder.
//
// Tokens, and the dimensions of values, are padded to whole panels. For each span of tokens, a head holds
//
//   keys:    [group of 64 tokens][dimension][token]
//   values:  [panel][token][16 dimensions]
//
// and the last span and group may be short. So a head is read front to back. A query meets it span by span with a
// running softmax, in the same order whichever queries share its task.
#pragma once

#include <cmath>
#include <type_traits>

#include "ops/softmax.h"
#include "ops/tile.h"

namespace firstlight {
namespace {

constexpr int64_t kTokensPerSpan = 256;  // a panel of their values is half the L1 cache
constexpr int64_t kKeyGroup = kMaxPanels * kPanel;

template <class T>
class ContextHead {
 public:
  ContextHead(const FullContext& context, int64_t head)
      : dim_(context.head_dim),
        tokens_(round_up(context.tokens, kPanel)),
        per_token_(dim_ + round_up(dim_, kPanel)),
        data_(static_cast<T*>(context.data) + head * tokens_ * per_token_) {}

  // A token's key has an element every `key_pitch`.
  T* key(int64_t token) const {
    return span(token) + token % kTokensPerSpan / kKeyGroup * kKeyGroup * dim_ + token % kKeyGroup;
  }
  int64_t key_pitch(int64_t token) const { return size_around(token, kKeyGroup); }
  T* value(int64_t token, int64_t d) const {
    const int64_t panel = size_around(token, kTokensPerSpan) * (dim_ + d / kPanel * kPanel);
    return span(token) + panel + token % kTokensPerSpan * kPanel + d % kPanel;
  }

  void write(int64_t token, const float* k, const float* v) const {
    T* const to = key(token);
    const int64_t pitch = key_pitch(token);
    for (int64_t d = 0; d < dim_; d += kLanes) {
      T narrow[kLanes];
      store(narrow, load_up_to(k + d, dim_ - d));
      for (int64_t i = 0; i < kLanes && d + i < dim_; ++i) to[(d + i) * pitch] = narrow[i];
    }
    for (int64_t d = 0; d < round_up(dim_, kPanel); d += kLanes) {
      store(value(token, d), d < dim_ ? load_up_to(v + d, dim_ - d) : Floats{});
    }
  }

 private:
  T* span(int64_t token) const { return data_ + token / kTokensPerSpan * kTokensPerSpan * per_token_; }
  int64_t size_around(int64_t token, int64_t whole) const { return std::min(whole, tokens_ - token / whole * whole); }

  const int64_t dim_, tokens_, per_token_;
  T* const data_;
};

inline void write_context(Context& context, const WriteContext& op, int64_t rows) {
  const int64_t dim = op.context.head_dim, groups = ceil_div(rows, kKeyGroup);
  with_type(op.context.dtype, [&](auto type) {
    context.pool.for_each(op.context.heads * groups, 1, [&](int64_t task, int) {
      const int64_t head = task / groups, first = task % groups * kKeyGroup;
      const ContextHead<decltype(type)> to(op.context, head);
      for (int64_t row = first; row < std::min(rows, first + kKeyGroup); ++row) {
        to.write(op.first + row, op.k[row] + head * dim, op.v[row] + head * dim);
      }
    });
  });
}

// Some queries of one head.
template <class T>
class FullAttention {
 public:
  static constexpr int64_t kMaxQueries = 96;  // with a span's scores, keys and values, they fit the L2 cache

  static int64_t floats_per_query(int64_t dim) { return kScorePitch + 2 * round_up(dim, kPanel) + 2 * kPanel; }

  FullAttention(const AttendFully& op, int64_t head, int64_t first_row, int64_t queries, float* scratch)
      : head_(op.context, head),
        tokens_(op.context.tokens),
        dim_(op.context.head_dim),
        width_(round_up(dim_, kPanel)),
        count_(queries),
        in_{op.q[first_row] + head * dim_, op.q.stride},
        out_{op.out[first_row] + head * dim_, op.out.stride},
        scores_{scratch, kScorePitch},
        queries_{scores_[count_], width_},
        totals_{queries_[count_], width_ + 2 * kPanel} {}

  void run() const {
    const float scale = static_cast<float>(M_LOG2E / std::sqrt(static_cast<double>(dim_)));
    for (int64_t q = 0; q < count_; ++q) {
      map(queries_[q], dim_, [&](Floats x) { return x * scale; }, in_[q]);
      std::fill_n(totals_[q], totals_.stride, 0.0f);
      peak(q) = -kInfinity;
    }
    for (int64_t first = 0; first < tokens_; first += kTokensPerSpan) {
      const int64_t tokens = std::min(kTokensPerSpan, tokens_ - first);
      score(first, tokens);
      for (int64_t q = 0; q < count_; ++q) weigh(q, tokens);
      add_values(first, tokens);
    }
    for (int64_t q = 0; q < count_; ++q) {
      const float share = 1 / sum_lanes(load(masses(q)));
      map(out_[q], dim_, [&](Floats x) { return x * share; }, totals_[q]);
    }
  }

 private:
  static constexpr int64_t kScorePitch = kTokensPerSpan + kPanel;  // a power of two would crowd a few cache sets

  // After a query's weighted values come the sums of its weights, by lane, and the score that they are relative to.
  float* masses(int64_t q) const { return totals_[q] + width_; }
  float& peak(int64_t q) const { return totals_[q][width_ + kPanel]; }

  // Adjacent in memory.
  struct Panels {
    const T* const* starts;
    int64_t count, pitch, depth;
  };

  void multiply_all(const Rows& x, const Panels& panels, const Rows& out, bool accumulate) const {
    const int64_t size = panels.count * kPanel * panels.depth;
    Lookahead ahead(panels.starts[0] + size, count_ > kMaxRows ? size * sizeof(T) : 0, count_);
    for_row_tiles(count_, [&](int64_t q, int64_t height) {
      ahead.advance();
      const auto product = [&](auto format) -> Product<decltype(format)> {
        return {x[q], x.stride, panels.starts, panels.pitch, panels.depth, out[q], out.stride, accumulate};
      };
      if constexpr (std::is_same_v<T, float>) {
        if (height == kMaxRows) {
          return multiply_panels<CachedFloats, kMaxRows>(product(CachedFloats{}), 0, panels.count);
        }
      }
      multiply(product(Plain<T>{}), height, panels.count);
    });
  }

  void score(int64_t first, int64_t tokens) const {
    for (int64_t at = 0; at < tokens; at += kKeyGroup) {
      const int64_t pitch = head_.key_pitch(first + at);
      const T* panels[kMaxPanels];
      for (int64_t i = 0; i < pitch / kPanel; ++i) panels[i] = head_.key(first + at) + i * kPanel;
      multiply_all(queries_, {panels, pitch / kPanel, pitch, dim_}, {scores_.data + at, scores_.stride}, false);
    }
  }

  // Turns a query's scores into weights, and shrinks its earlier sums if it has a new peak.
  void weigh(int64_t q, int64_t tokens) const {
    float* const scores = scores_[q];
    const int64_t padded = round_up(tokens, kPanel);
    std::fill(scores + tokens, scores + padded, -kInfinity);
    const float highest = highest_score(scores, padded);
    if (highest > peak(q)) {
      const Floats share = weight_of(splat(peak(q) - highest));
      map(totals_[q], width_ + kLanes, [&](Floats x) { return x * share; }, totals_[q]);
      peak(q) = highest;
    }
    store(masses(q), load(masses(q)) + weigh_scores(scores, padded, peak(q)));
  }

  void add_values(int64_t first, int64_t tokens) const {
    const int64_t at_once = count_ > kMaxRows ? panels_for(kMaxRows) : kMaxPanels;
    for (int64_t d = 0; d < width_; d += at_once * kPanel) {
      const int64_t count = std::min(at_once, (width_ - d) / kPanel);
      const T* panels[kMaxPanels];
      for (int64_t i = 0; i < count; ++i) panels[i] = head_.value(first, d + i * kPanel);
      multiply_all(scores_, {panels, count, kPanel, tokens}, {totals_.data + d, totals_.stride}, true);
    }
  }

  const ContextHead<T> head_;
  const int64_t tokens_, dim_, width_, count_;
  const Rows in_, out_, scores_, queries_, totals_;
};

inline void attend_fully(Context& context, const AttendFully& op, int64_t rows) {
  with_type(op.context.dtype, [&](auto type) {
    using Task = FullAttention<decltype(type)>;
    const int64_t height = even_share(rows, Task::kMaxQueries);
    const int64_t blocks = ceil_div(rows, height), per_thread = height * Task::floats_per_query(op.context.head_dim);
    float* scratch = context.per_thread.get<float>(context.pool.size() * per_thread);
    context.pool.for_each(op.context.heads * blocks, 1, [&](int64_t task, int thread) {
      const int64_t first = task % blocks * height;
      Task(op, task / blocks, first, std::min(height, rows - first), scratch + thread * per_thread).run();
    });
  });
}

}  // namespace
}  // namespace firstlight
