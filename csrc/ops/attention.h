// Causal attention over the paged cache, for one new token or thousands.
//
// The context is cut into spans at fixed absolute positions. Each span gets a running softmax of its own,
// and the spans are merged in order. A query's arithmetic is therefore the same whichever queries
// share its task, and whether one thread takes all its spans or several take one each.
#pragma once

#include <numeric>

#include "ops/rotary.h"
#include "ops/sheaf_attention.h"

namespace firstlight {
namespace {

constexpr int64_t kSpan = 8 * kSheaf;

// The new tokens of a step.
struct Tokens {
  Rows q;
  Rows k;
  Rows v;
  HeadTransform transform;
  int64_t heads;
  bool gated;  // a gate follows each query head
  double scale;
  Rows out;
};

// Adjacent rows of one sequence. With a KV head, they make a task.
struct Run {
  int64_t first_row;
  int64_t rows;
  int64_t first_span;
  int64_t spans;
  bool is_split = false;     // its spans are computed first, by any thread, and its tasks only merge them
  int64_t split_before = 0;  // the spans of earlier runs that are split
};

template <class T>
class Attention {
 public:
  Attention(Context& context, const Tokens& op, const KvCache& cache, int64_t rows)
      : pool_(context.pool),
        op_(op),
        cache_(cache),
        group_(op.heads / cache.kv_heads),
        value_dim_(cache.latent_rank ? cache.latent_rank : cache.head_dim),
        key_width_(round_up(cache.head_dim, kPanel)),
        width_(round_up(value_dim_, kPanel)),
        runs_(context.tasks.get<Run>(rows)) {
    find_runs(rows);
    split_long_runs();
    const int64_t queries = std::max(most_queries_, std::min(most_queries_, kMinWidenedQueries) * cache.kv_heads);
    per_thread_ = round_up(queries * floats_per_query(), kPanel) + QueryBlock::widened_floats(key_width_);
    scratch_ = context.per_thread.get<float>(pool_.size() * per_thread_);
    saved_ = context.shared.get<float>(split_spans_ * saved_floats_);
  }

  void run() const {
    const int64_t heads = cache_.kv_heads, tasks = count_ * heads;
    const int64_t heads_at_once = most_queries_ < kMinWidenedQueries ? heads : 1;
    if (stores_first_) {
      pool_.for_each(tasks, 1, [&](int64_t task, int thread) {
        store_tokens(runs_[task / heads], task % heads, kAll, scratch_ + thread * per_thread_);
      });
    }
    const auto for_heads = [&](int64_t count, int64_t at_once, const auto& body) {
      pool_.for_ranges(count * heads, at_once, [&](int64_t begin, int64_t end, int thread) {
        for (int64_t index = begin / heads; index * heads < end; ++index) {
          body(index, Range{begin - index * heads, end - index * heads}.within({0, heads}), thread);
        }
      });
    };
    if (split_spans_) {
      for_heads(split_spans_, heads_at_once, [&](int64_t span, Range some, int thread) { save(span, some, thread); });
    }
    for_heads(count_, heads_at_once, [&](int64_t index, Range some, int thread) {
      finish(runs_[count_ - 1 - index], some, thread);  // a prompt's long contexts first
    });
  }

 private:
  static constexpr int64_t kTaskBytes = 256 << 10;  // of queries, scores and sums: half of Zen 3's L2 cache
  static constexpr int64_t kLeastQueries = 48;  // that are worth a task, for it widens all its keys and values
  static constexpr int64_t kTasksPerThread = 4;
  static constexpr int64_t kMaxSavedBytes = 32 << 20;
  static constexpr int64_t kRowsAhead = 3;
  static constexpr Range kAll{0, std::numeric_limits<int64_t>::max()};

  // A run, some adjacent KV heads, and one thread's memory. Queries are in the order [KV head][row][head of its group].
  struct Task {
    const Run& run;
    Range heads;
    QueryBlock first_block;
    Partials part, total;

    int64_t first_query(int64_t head) const { return (head - heads.from) * first_block.count; }
  };

  int64_t floats_per_query() const {
    return key_width_ + kSheaf + 2 * Partials::floats_per_query(width_) + sizeof(Range) / sizeof(float);
  }

  Task task_for(const Run& run, Range heads, int thread) const {
    const int64_t count = run.rows * group_, all = count * heads.size();
    float* const widened = scratch_ + thread * per_thread_;
    const Rows queries{widened + QueryBlock::widened_floats(key_width_), key_width_};
    const Partials part{queries[all], width_}, total = part.from(all);
    float* const scores = total.from(all).data;
    Range* const seen = reinterpret_cast<Range*>(scores + count * kSheaf);
    for (int64_t row = 0; row < run.rows; ++row) std::fill_n(seen + row * group_, group_, seen_by(run.first_row + row));
    return {run, heads, {queries, count, cache_.head_dim, seen, scores, widened}, part, total};
  }

  Range seen_by(int64_t row) const {
    const int64_t until = cache_.positions[row] + 1;
    return {cache_.window ? std::max<int64_t>(0, until - cache_.window) : 0, until};
  }

  // As many as fit the cache and leave tasks for all threads, and whole tiles of queries if possible.
  int64_t most_rows_of_a_run(int64_t rows) const {
    const int64_t fitting = kTaskBytes / sizeof(float) / floats_per_query();
    const int64_t share = rows * op_.heads / (kTasksPerThread * pool_.size());
    const int64_t most = std::max<int64_t>(1, std::max(kLeastQueries, std::min(fitting, share)) / group_);
    const int64_t unit = kMaxRows / std::gcd<int64_t>(kMaxRows, group_);
    return most < unit ? most : most / unit * unit;
  }

  void find_runs(int64_t rows) {
    const int64_t longest = most_rows_of_a_run(rows);
    const auto goes_on = [&](int64_t row) {
      return row < rows && cache_.table_starts[row] == cache_.table_starts[row - 1];
    };
    for (int64_t first = 0, end; first < rows; first = end) {
      for (end = first + 1; end < first + longest && goes_on(end);) ++end;
      const int64_t first_span = seen_by(first).from / kSpan;
      runs_[count_++] = {first, end - first, first_span, ceil_div(seen_by(end - 1).until, kSpan) - first_span};
      most_queries_ = std::max(most_queries_, (end - first) * group_);
      stores_first_ |= goes_on(end);
    }
  }

  // A task that is more than its share of the work would leave the other threads waiting.
  void split_long_runs() {
    const auto work = [&](const Run& run) {
      return seen_by(run.first_row + run.rows - 1).size() * std::max<int64_t>(run.rows * group_, kMaxRows);
    };
    int64_t total = 0;
    for (int64_t i = 0; i < count_; ++i) total += work(runs_[i]) * cache_.kv_heads;
    for (Run* run = runs_; run < runs_ + count_; ++run) {
      const int64_t floats = std::max(saved_floats_, run->rows * op_.heads * Partials::floats_per_query(width_));
      run->split_before = split_spans_;
      run->is_split = pool_.size() > 1 && run->spans > 1 && work(*run) * kTasksPerThread * pool_.size() > total &&
                      (split_spans_ + run->spans) * floats * 4 <= kMaxSavedBytes;
      if (!run->is_split) continue;
      split_spans_ += run->spans;
      saved_floats_ = floats;
    }
  }

  static FL_INLINE void prefetch(const void* start, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(static_cast<const char*>(start) + i);
  }

  // Into `to`. The step's rows are only read, for a line that one core writes is slow for another to get.
  void transform(int64_t row, bool is_query, const float* from, float* to) const {
    map(to, cache_.head_dim, [](Floats x) { return x; }, from);
    transform_head(op_.transform, row, is_query, to, cache_.head_dim);
  }

  // Those of a run's keys and values that are at these positions.
  void store_tokens(const Run& run, int64_t head, Range positions, float* spare) const {
    const Pages<T> pages(cache_, run.first_row, head);
    const int64_t dim = cache_.head_dim;
    for (int64_t row = run.first_row, end = row + run.rows; row < end; ++row) {
      const int64_t position = cache_.positions[row];
      if (position < positions.from || position >= positions.until) continue;
      if (row + kRowsAhead < end) {
        prefetch(op_.k[row + kRowsAhead] + head * dim, dim * sizeof(float));
        prefetch(op_.v[row + kRowsAhead] + head * dim, dim * sizeof(float));
      }
      if (row + kPage < end) {
        const int64_t share = pages.page_bytes() / kPage;
        prefetch(reinterpret_cast<const char*>(pages.keys(position / kPage + 1)) + position % kPage * share, share);
      }
      transform(row, false, op_.k[row] + head * dim, spare);
      pages.write(position, spare, op_.v[row] + head * dim);
    }
  }

  // Calls body(row, query head, index among the task's queries).
  template <class Body>
  FL_INLINE void for_queries(const Task& task, const Body& body) const {
    for (int64_t head = task.heads.from, q = 0; head < task.heads.until; ++head) {
      for (int64_t row = task.run.first_row; row < task.run.first_row + task.run.rows; ++row) {
        for (int64_t i = 0; i < group_; ++i) body(row, head * group_ + i, q++);
      }
    }
  }

  int64_t query_column(int64_t head) const { return head * cache_.head_dim * (1 + op_.gated); }

  void gather_queries(const Task& task) const {
    const float scale = static_cast<float>(op_.scale * M_LOG2E);
    const int64_t dim = cache_.head_dim;
    for_queries(task, [&](int64_t row, int64_t head, int64_t q) {
      float* const ready = task.first_block.queries[q];
      if (task.run.rows > kRowsAhead) prefetch(op_.q[row + kRowsAhead] + query_column(head), dim * sizeof(float));
      transform(row, true, op_.q[row] + query_column(head), ready);
      map(ready, dim, [=](Floats x) { return x * scale; }, ready);
    });
  }

  // The heads take turns on each sheaf, and so read its blocks front to back. The task goes on to `goes_until`.
  void attend_span(const Task& task, int64_t span, int64_t goes_until, const Partials& out, bool is_first) const {
    const Run& run = task.run;
    const Range all{seen_by(run.first_row).from, seen_by(run.first_row + run.rows - 1).until};
    const Range tokens = all.within({span * kSpan, (span + 1) * kSpan});
    const auto pages_at = [&](int64_t head, int64_t origin) {
      const Range sheaf{origin, std::min(origin + kSheaf, goes_until)};
      return pages_of(Pages<T>(cache_, run.first_row, head), all.within(sheaf));
    };
    const int64_t start = tokens.in_whole(kSheaf).from;
    if (is_first) {
      NextPages first = pages_at(task.heads.from, start);
      first.fetch(first.bytes);
      gather_queries(task);
    }
    out.clear(task.first_query(task.heads.until));
    for (int64_t origin = start; origin < tokens.until; origin += kSheaf) {
      for (int64_t head = task.heads.from; head < task.heads.until; ++head) {
        // Unless another run reads them, new tokens are stored when their page has been fetched.
        if (!stores_first_ && origin + kSheaf > cache_.positions[run.first_row]) {
          store_tokens(run, head, {origin, origin + kSheaf}, task.first_block.widened);
        }
        QueryBlock block = task.first_block;
        block.queries.data = block.queries[task.first_query(head)];
        const bool is_last = head + 1 == task.heads.until;
        NextPages next = is_last ? pages_at(task.heads.from, origin + kSheaf) : pages_at(head + 1, origin);
        SheafAttention<T>({cache_, run.first_row, head}, block, origin, out.from(task.first_query(head)), next).run();
      }
    }
  }

  Partials saved(const Run& run, int64_t index, int64_t head) const {
    return Partials{saved_ + (run.split_before + index) * saved_floats_, width_}.from(head * run.rows * group_);
  }

  // `split_span` counts the spans of all split runs.
  void save(int64_t split_span, Range heads, int thread) const {
    const Run& run = *std::partition_point(runs_, runs_ + count_, [&](const Run& each) {
      return each.split_before + each.is_split * each.spans <= split_span;
    });
    const int64_t index = split_span - run.split_before, span = run.first_span + index;
    attend_span(task_for(run, heads, thread), span, (span + 1) * kSpan, saved(run, index, heads.from), true);
  }

  void finish(const Run& run, Range heads, int thread) const {
    const Task task = task_for(run, heads, thread);
    if (!run.is_split) attend_span(task, run.first_span, kAll.until, task.total, true);
    for (int64_t index = !run.is_split; index < run.spans; ++index) {
      const int64_t span = run.first_span + index;
      const Partials part = run.is_split ? saved(run, index, heads.from) : task.part;
      if (!run.is_split) attend_span(task, span, kAll.until, part, false);
      for_queries(task, [&](int64_t row, int64_t, int64_t q) {
        const Range seen = seen_by(row);
        if (seen.within({span * kSpan, (span + 1) * kSpan}).empty()) return;
        seen.from >= span * kSpan ? task.total.copy(q, part) : task.total.merge(q, part);
      });
    }
    write_outputs(task);
  }

  void write_outputs(const Task& task) const {
    for_queries(task, [&](int64_t row, int64_t head, int64_t q) {
      float* const out = op_.out[row] + head * value_dim_;
      if (task.run.rows > kRowsAhead) prefetch(out + kRowsAhead * op_.out.stride, value_dim_ * sizeof(float));
      const float share = 1 / sum_lanes(load(task.total.masses(q)));
      map(out, value_dim_, [=](Floats x) { return x * share; }, task.total.values()[q]);
      if (!op_.gated) return;
      const float* gates = op_.q[row] + query_column(head) + cache_.head_dim;
      map(out, value_dim_, [](Floats x, Floats gate) { return x * sigmoid(gate); }, out, gates);
    });
  }

  ThreadPool& pool_;
  const Tokens& op_;
  const KvCache& cache_;
  const int64_t group_;  // query heads per KV head
  const int64_t value_dim_;
  const int64_t key_width_, width_;  // of the keys and the values, padded
  Run* const runs_;
  int64_t count_ = 0, most_queries_ = 0;
  bool stores_first_ = false;  // some sequence has several runs
  int64_t split_spans_ = 0, saved_floats_ = 0, per_thread_;
  float *scratch_, *saved_;
};

// Stores the tokens' keys and values, and attends to them and all before.
inline void attend_to_cache(Context& context, const Tokens& tokens, const KvCache& cache, int64_t rows) {
  with_element(cache, [&](auto type) { Attention<decltype(type)>(context, tokens, cache, rows).run(); });
}

inline void attend(Context& context, const Attend& op, int64_t rows) {
  const KvCache& cache = op.cache;
  const Rows k{op.qkv.data + op.heads * cache.head_dim * (1 + op.gated), op.qkv.stride};
  const Rows v{k.data + cache.kv_heads * cache.head_dim, k.stride};
  attend_to_cache(context, {op.qkv, k, v, op.transform, op.heads, op.gated != 0, op.scale, op.out}, cache, rows);
}

}  // namespace
}  // namespace firstlight
