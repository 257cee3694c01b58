// Rows times packed matrices, with bias and gated activation applied as each tile completes.
// Several products can share one parallel loop, as the experts of a layer do.
#pragma once

#include <new>

#include "ops/integer.h"
#include "ops/quantized.h"
#include "ops/tall.h"

namespace firstlight {
namespace {

// Rows that share one pass over the weights. 96 make the pass bound by arithmetic, while their
// inputs still fit the L2 or L3 cache.
constexpr int64_t kRowBlock = 96;
// Threads share the work in units of whole tiles that keep gate and up together.
constexpr int64_t kUnit = std::max(2, panels_for(kMaxRows));

// From this many rows on, widening 16-bit weights once costs less than widening them in each tile: 5 to 15% on Zen 1.
constexpr int64_t kWidenFrom = 24;

inline void multiply_floats(const Product<Plain<float>>& p, int64_t rows, int64_t panels) { multiply(p, rows, panels); }

inline bool rounds_inputs(const Context& context, const Matrix& m) {
  return context.bfloat_dot && m.dtype == kBfloat16;
}

// One product.
struct Job {
  const Matrix* matrix;
  Rows x;
  const int32_t* picks;  // [rows]: which rows of x; null for the first ones
  int64_t rows;
  const float* bias;
  Rows out;
};

// A job, and how it is cut up.
class Work {
 public:
  Work(const Context& context, const Job& job, const Work* previous)
      : rows_before(previous ? previous->rows_before + previous->job_.rows : 0),
        units_before(previous ? previous->units_before + previous->units() : 0),
        context_(context),
        job_(job),
        m_(*job.matrix),
        block_rows_(even_share(job.rows, kRowBlock)),
        units_per_block_(ceil_div(count_panels(m_), kUnit)) {}

  const int64_t rows_before, units_before;  // of the earlier jobs

  int64_t units() const { return ceil_div(job_.rows, block_rows_) * units_per_block_; }

  // The floats that the inputs take in the form that the matrix needs; 0 if they have it already.
  int64_t prepared_size() const {
    if (m_.integer) return ceil_div(job_.rows, block_rows_) * rounded_size(m_, block_rows_);
    if (m_.codes) return job_.rows * Groups(m_).count * input_pitch(Groups(m_));
    return job_.picks || rounds_inputs() ? job_.rows * depth() : 0;
  }
  void prepare_in(float* memory) { prepared_ = prepared_size() ? memory : nullptr; }

  void prepare(int64_t row, float* spare) const {
    const float* x = job_.x[job_.picks ? job_.picks[row] : row];
    if (m_.integer) {
      const int64_t first = row / block_rows_ * block_rows_;
      integers().round(m_, x, row - first, std::min(block_rows_, job_.rows - first), spare, rounded_block(first));
    } else if (m_.codes) {
      with_decoder(context_, m_, [&](auto decoder) {
        prepare_quantized<decltype(decoder)>(m_, x, row, job_.rows, prepared_);
      });
    } else if (rounds_inputs()) {
      round_to_bfloats(x, prepared_ + row * depth());
    } else if (prepared_) {
      std::copy_n(x, m_.inputs, prepared_ + row * depth());
    }
  }

  // For each thread, to prepare or compute in.
  int64_t spare_floats() const {
    return std::max(kRowBlock * kTotalsPitch + kDecodedBytes / 4, round_up(m_.inputs, kPanel) + kMaxGroup);
  }

  // Computes at most `limit` units from `unit` on, and returns how many.
  int64_t compute(int64_t unit, int64_t limit, float* spare) const {
    const int64_t in_block = unit % units_per_block_, first_row = unit / units_per_block_ * block_rows_;
    const int64_t taken = std::min({kMaxPanels / kUnit, units_per_block_ - in_block, limit});
    const Part part{first_row, std::min(block_rows_, job_.rows - first_row), in_block * kUnit,
                    std::min(taken * kUnit, count_panels(m_) - in_block * kUnit)};
    if (m_.integer) {
      integers().multiply({m_, rounded_block(first_row), part.rows, part.first_panel, part.panels, job_.bias,
                           {job_.out[first_row], job_.out.stride}});
    } else if (m_.codes) {
      compute_quantized(part, spare);
    } else if (part.rows >= kWidenFrom && m_.dtype != kFloat32 && !rounds_inputs()) {
      m_.dtype == kBfloat16 ? compute_widened<BfloatPairs>(part, spare) : compute_widened<Plain<Half>>(part, spare);
    } else {
      compute_plain(part, rounds_inputs()         ? context_.bfloat_dot
                          : m_.dtype == kBfloat16 ? multiply_packed<BfloatPairs>
                          : m_.dtype == kFloat16  ? multiply_packed<Plain<Half>>
                                                  : multiply_packed<Plain<float>>);
    }
    return taken;
  }

 private:
  struct Part {
    int64_t first_row, rows, first_panel, panels;
  };

  bool rounds_inputs() const { return firstlight::rounds_inputs(context_, m_); }
  int64_t depth() const { return rounds_inputs() ? ceil_div(m_.inputs, 2) : m_.inputs; }

  const IntegerKernels& integers() const { return context_.vnni ? *context_.vnni : kIntegerKernels; }
  uint8_t* rounded_block(int64_t first_row) const {
    return reinterpret_cast<uint8_t*>(prepared_ + first_row / block_rows_ * rounded_size(m_, block_rows_));
  }

  void round_to_bfloats(const float* x, float* pairs) const {
    for (int64_t k = 0; k < m_.inputs; k += 2 * kLanes) {
      Bfloat narrow[2 * kLanes] = {};
      for (int64_t i = 0; i < 2 * kLanes && k + i < m_.inputs; i += kLanes) {
        store(narrow + i, load_up_to(x + k + i, m_.inputs - k - i));
      }
      store_up_to(pairs + k / 2, depth() - k / 2, read_as<Floats>(narrow));
    }
  }

  void compute_plain(const Part& part, MultiplyPacked multiply) const {
    const Rows x = prepared_ ? Rows{prepared_, depth()} : job_.x;
    const int64_t panel_bytes = panel_elements(m_) * size_of(m_.dtype);
    const char* panels = static_cast<const char*>(m_.data) + part.first_panel * panel_bytes;
    int64_t tile = 0;
    for_row_tiles(part.rows, [&](int64_t offset, int64_t height) {
      const int64_t row = part.first_row + offset;
      alignas(64) float sums[kMaxRows][kTotalsPitch];
      const Prefetch prefetch = prefetch_for(panel_bytes, part.panels, tile++, ceil_div(part.rows, kMaxRows));
      for (int64_t r = 0; r < height; ++r) prefetch_outputs(m_, part.first_panel, part.panels, job_.out[row + r]);
      multiply({{x[row], x.stride}, height, depth(), panels, panel_bytes, part.panels, {sums[0], kTotalsPitch},
                prefetch});
      for (int64_t r = 0; r < height; ++r) write_outputs(part, row + r, sums[r]);
    });
  }

  // Many rows share a float32 copy of a few hundred inputs of a panel, which stays in the L1 cache.
  template <class Format>
  void compute_widened(const Part& part, float* totals) const {
    using Element = typename Format::Element;
    const Rows x = prepared_ ? Rows{prepared_, depth()} : job_.x;
    float* const copy = totals + kRowBlock * kTotalsPitch;
    const float* copies[kDecodedPanels];
    for (int64_t k = 0; k < m_.inputs; k += kDecodedDepth) {
      const int64_t depth = std::min(kDecodedDepth, m_.inputs - k);
      for (int64_t first = 0; first < part.panels; first += kDecodedPanels) {
        const int64_t count = std::min<int64_t>(kDecodedPanels, part.panels - first);
        for (int64_t p = 0; p < count; ++p) {
          const int64_t start = (part.first_panel + first + p) * panel_elements(m_) + k * kPanel;
          copies[p] = widen_lines<Format>(static_cast<const Element*>(m_.data) + start / Format::kDepth, depth,
                                          copy + p * kDecodedDepth * kPanel);
        }
        for_row_tiles(part.rows, [&](int64_t row, int64_t height) {
          float* out = totals + row * kTotalsPitch + first * kPanel;
          multiply_floats({x[part.first_row + row] + k, x.stride, copies, kPanel, depth, out, kTotalsPitch, k > 0},
                          height, count);
        });
      }
    }
    write_totals(part, totals);
  }

  void compute_quantized(const Part& part, float* totals) const {
    const int64_t pitch = input_pitch(Groups(m_));
    const GroupInputs inputs{prepared_ + part.first_row * pitch, pitch, job_.rows * pitch};
    uint8_t* spare = reinterpret_cast<uint8_t*>(totals + kRowBlock * kTotalsPitch);
    with_decoder(context_, m_, [&](auto decoder) {
      multiply_quantized<decltype(decoder)>(m_, part.first_panel, part.panels, inputs, part.rows, totals, spare);
    });
    write_totals(part, totals);
  }

  void write_totals(const Part& part, const float* totals) const {
    for (int64_t r = 0; r < part.rows; ++r) write_outputs(part, part.first_row + r, totals + r * kTotalsPitch);
  }

  void write_outputs(const Part& part, int64_t row, const float* sums) const {
    firstlight::write_outputs(m_, job_.bias, part.first_panel, part.panels, sums, kPanel, job_.out[row]);
  }

  const Context& context_;
  const Job job_;
  const Matrix& m_;
  const int64_t block_rows_, units_per_block_;
  float* prepared_ = nullptr;
};

// There is at least one job, and each has at least one row.
inline void multiply_jobs(Context& context, const Job* jobs, int64_t count) {
  Work* const works = context.tasks.get<Work>(count);
  int64_t floats = 0, rows = 0, units = 0, spare_floats = 0;
  for (int64_t i = 0; i < count; ++i) {
    new (works + i) Work(context, jobs[i], i ? works + i - 1 : nullptr);
    floats += round_up(works[i].prepared_size(), kPanel);
    rows += jobs[i].rows;
    units += works[i].units();
    spare_floats = std::max(spare_floats, works[i].spare_floats());
  }
  const auto owner = [&](int64_t index, const int64_t Work::*before) -> const Work& {
    return std::partition_point(works, works + count, [&](const Work& work) { return work.*before <= index; })[-1];
  };

  float* spare = context.per_thread.get<float>(context.pool.size() * spare_floats);
  if (floats) {
    float* memory = context.shared.get<float>(floats);
    for (int64_t i = 0; i < count; memory += round_up(works[i++].prepared_size(), kPanel)) works[i].prepare_in(memory);
    context.pool.for_each(rows, 8, [&](int64_t row, int thread) {
      const Work& work = owner(row, &Work::rows_before);
      work.prepare(row - work.rows_before, spare + thread * spare_floats);
    });
  }
  context.pool.for_ranges(units, 16, [&](int64_t begin, int64_t end, int thread) {
    while (begin < end) {
      const Work& work = owner(begin, &Work::units_before);
      begin += work.compute(begin - work.units_before, end - begin, spare + thread * spare_floats);
    }
  });
}

inline void linear(Context& context, const Linear& op, int64_t rows) {
  if (TallProduct::suits(op.matrix, rows) && !rounds_inputs(context, op.matrix)) {
    return TallProduct::run(context, op, rows);
  }
  const Job job{&op.matrix, op.x, nullptr, rows, op.bias, op.out};
  multiply_jobs(context, &job, 1);
}

inline void silu_multiply(Context& context, const SiluMultiply& op, int64_t rows) {
  context.pool.for_each(rows, 4, [&](int64_t row, int) {
    map(op.out[row], op.width, [](Floats gate, Floats up) { return silu(gate) * up; }, op.gate[row], op.up[row]);
  });
}

}  // namespace
}  // namespace firstlight
