// What an encoder of text does to a step of many whole texts, which lie end to end with no padding.
#pragma once

#include "ops/full_attention.h"

namespace firstlight {
namespace {

// Each text's first row, and then the count of rows. A text starts at position 0.
class TextRows {
 public:
  TextRows(Context& context, const int32_t* positions, int64_t rows) : starts_(context.tasks.get<int64_t>(rows + 1)) {
    for (int64_t row = 0; row < rows; ++row) {
      if (row == 0 || positions[row] == 0) starts_[count_++] = row;
    }
    starts_[count_] = rows;
  }

  int64_t count() const { return count_; }
  int64_t first(int64_t text) const { return starts_[text]; }
  int64_t length(int64_t text) const { return starts_[text + 1] - starts_[text]; }
  int64_t longest() const {
    int64_t most = 0;
    for (int64_t text = 0; text < count_; ++text) most = std::max(most, length(text));
    return most;
  }

 private:
  int64_t* const starts_;
  int64_t count_ = 0;
};

// A task is one head of one text. Its keys and values are laid out in the thread's own memory, and stay in its cache.
inline void attend_within_texts(Context& context, const AttendWithinTexts& op, int64_t rows) {
  using Task = FullAttention<float>;
  const TextRows texts(context, op.positions, rows);
  const int64_t dim = op.head_dim, width = op.heads * dim;
  const int64_t for_context = round_up(texts.longest(), kPanel) * (dim + round_up(dim, kPanel));
  const int64_t per_thread = for_context + Task::kMaxQueries * Task::floats_per_query(dim);
  float* const scratch = context.per_thread.get<float>(context.pool.size() * per_thread);
  context.pool.for_ranges(texts.count() * op.heads, op.heads, [&](int64_t begin, int64_t end, int thread) {
    float* const own = scratch + thread * per_thread;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = texts.first(task / op.heads), tokens = texts.length(task / op.heads);
      const int64_t column = task % op.heads * dim;
      const AttendFully head{{own, kFloat32, tokens, 1, dim},
                             {op.qkv[first] + column, op.qkv.stride},
                             {op.out[first] + column, op.out.stride}};
      const ContextHead<float> held(head.context, 0);
      for (int64_t token = 0; token < tokens; ++token) {
        held.write(token, head.q[token] + width, head.q[token] + 2 * width);
      }
      const int64_t height = even_share(tokens, Task::kMaxQueries);
      for (int64_t row = 0; row < tokens; row += height) {
        Task(head, 0, row, std::min(height, tokens - row), own + for_context).run();
      }
    }
  });
}

inline void pool_texts(Context& context, const PoolTexts& op, int64_t rows) {
  const TextRows texts(context, op.positions, rows);
  context.pool.for_each(texts.count(), 1, [&](int64_t text, int) {
    const int64_t first = texts.first(text), last = first + texts.length(text) - 1;
    float* const out = op.x[last];
    if (op.mode == kFirstRow) return map(out, op.width, [](Floats x) { return x; }, op.x[first]);
    for (int64_t row = first; row < last; ++row) {
      if (op.mode == kMeanOfRows) {
        map(out, op.width, [](Floats a, Floats b) { return a + b; }, out, op.x[row]);
      } else {  // NaN wins, so that it is noticed
        map(out, op.width, [](Floats a, Floats b) { return a != a ? a : max(a, b); }, out, op.x[row]);
      }
    }
    const float count = static_cast<float>(texts.length(text));
    if (op.mode == kMeanOfRows) map(out, op.width, [=](Floats x) { return x / count; }, out);
  });
}

}  // namespace
}  // namespace firstlight
