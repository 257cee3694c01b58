// Products of a hundred rows and more, as in an encoder or a long prompt, with weights that are not quantized.
//
// The inputs are first copied into the order in which the tiles read them,
//
//   [block of rows][slab of inputs][tile][run of 8 inputs][row][input]
//
// so they stream from the L2 cache past a slab of weights in L1. Each output is the same chain of multiply-adds as in
// tile.h, so a row has the same bits here as alone.
#pragma once

#include "ops/matrix.h"

namespace firstlight {
namespace {

class TallProduct {
 public:
  static bool suits(const Matrix& m, int64_t rows) {
    return !m.codes && rows >= kMinRows && m.inputs % kRun == 0 && count_panels(m) >= kMinPanels;
  }

  static void run(Context& context, Linear op, int64_t rows) {
    const int64_t at_once = even_share(rows, std::max(kBlockRows, kMaxCopiedFloats / op.matrix.inputs));
    for (; rows > 0; rows -= at_once, op.x.data = op.x[at_once], op.out.data = op.out[at_once]) {
      TallProduct(context, op, std::min(at_once, rows)).run(context);
    }
  }

 private:
  static constexpr int64_t kMinRows = 96, kMinPanels = 8;  // below these, the copy costs what it saves
  static constexpr int64_t kRun = 8;
  static constexpr int kPanels = panels_for(kMaxRows);
  static constexpr int64_t kSlab = kWidenedDepth;
  static constexpr int64_t kBlockRows = 192;  // a slab of their inputs stays in the L2 cache
  static constexpr int64_t kMaxCopiedFloats = 1 << 20;
  static constexpr int64_t kTotalsFloats = kMaxPanels * kBlockRows * kPanel;
  static constexpr int64_t kSpareFloats = kTotalsFloats + kPanels * kSlab * kPanel;

  TallProduct(Context& context, const Linear& op, int64_t rows)
      : op_(op),
        m_(op.matrix),
        rows_(rows),
        block_rows_(even_share(rows, kBlockRows)),
        blocks_(ceil_div(rows, block_rows_)),
        copy_(context.shared.get<float>(blocks_ * block_rows_ * m_.inputs)) {}

  void run(Context& context) const {
    context.pool.for_each(ceil_div(rows_, kMaxRows), 2, [&](int64_t tile, int) { copy_tile(tile * kMaxRows); });
    // Threads share the work in units of whole tiles that keep gate and up together.
    constexpr int64_t kUnit = std::max(2, kPanels);
    const int64_t units = ceil_div(count_panels(m_), kUnit);
    float* spare = context.per_thread.get<float>(context.pool.size() * kSpareFloats);
    context.pool.for_ranges(blocks_ * units, 8, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t taken; begin < end; begin += taken) {
        taken = std::min({kMaxPanels / kUnit, units - begin % units, end - begin});
        const int64_t first = begin % units * kUnit;
        compute(begin / units * block_rows_, first, std::min(taken * kUnit, count_panels(m_) - first),
                spare + thread * kSpareFloats);
      }
    });
  }

  int64_t depth_at(int64_t k) const { return std::min(kSlab, m_.inputs - k); }

  // Of the tile that starts `row` rows into a block, for the slab that starts at input k.
  float* inputs(int64_t block_start, int64_t row, int64_t k) const {
    return copy_ + block_start * m_.inputs + k * block_rows_ + row * depth_at(k);
  }

  // The last row stands in for those that the last tile lacks.
  void copy_tile(int64_t first) const {
    const int64_t row = first % block_rows_;
    for (int64_t k = 0; k < m_.inputs; k += kSlab) {
      for (int64_t r = 0, depth = depth_at(k); r < kMaxRows; ++r) {
        const float* from = op_.x[std::min(first + r, rows_ - 1)] + k;
        float* to = inputs(first - row, row, k) + r * kRun;
        for (int64_t i = 0; i < depth; i += kRun) std::memcpy(to + i * kMaxRows, from + i, kRun * sizeof(float));
      }
    }
  }

  const char* stored(int64_t panel, int64_t k) const {
    return static_cast<const char*>(m_.data) + (panel * panel_elements(m_) + k * kPanel) * size_of(m_.dtype);
  }

  const float* as_floats(int64_t panel, int64_t k, float* spare) const {
    const void* lines = stored(panel, k);
    if (m_.dtype == kFloat32) return static_cast<const float*>(lines);
    return m_.dtype == kBfloat16 ? widen_lines<BfloatPairs>(static_cast<const uint32_t*>(lines), depth_at(k), spare)
                                 : widen_lines<Plain<Half>>(static_cast<const Half*>(lines), depth_at(k), spare);
  }

  // `totals` is [kMaxPanels, kBlockRows, kPanel], with room after it for widened weights.
  void compute(int64_t block_start, int64_t first_panel, int64_t panels, float* totals) const {
    const int64_t rows = std::min(block_rows_, rows_ - block_start);
    for (int64_t k = 0; k < m_.inputs; k += kSlab) {
      const bool is_last_slab = k + kSlab >= m_.inputs;
      for (int64_t p = 0; p < panels; p += kPanels) {
        const int64_t count = std::min<int64_t>(kPanels, panels - p);
        const bool ends_slab = p + count == panels;
        const int64_t next_panel = first_panel + (ends_slab && !is_last_slab ? 0 : p + count);
        const int64_t next_k = !ends_slab ? k : is_last_slab ? 0 : k + kSlab;
        const float* weights[kPanels];
        Lookahead ahead[kPanels];
        for (int64_t i = 0; i < count; ++i) {
          weights[i] = as_floats(first_panel + p + i, k, totals + kTotalsFloats + i * kSlab * kPanel);
          ahead[i] = {stored(next_panel + i, next_k), depth_at(next_k) * kPanel * size_of(m_.dtype), rows};
        }
        for (int64_t row = 0; row < rows; row += kMaxRows) {
          for (int64_t i = 0; i < count; ++i) ahead[i].advance();
          const int64_t finished = is_last_slab && ends_slab ? std::min<int64_t>(kMaxRows, rows - row) : 0;
          for (int64_t r = row; r < row + finished; ++r) {
            prefetch_outputs(m_, first_panel, panels, op_.out[block_start + r]);
          }
          multiply_panels<kPanels>(inputs(block_start, row, k), weights, count, depth_at(k),
                                   totals + (p * kBlockRows + row) * kPanel, k > 0);
          for (int64_t r = row; r < row + finished; ++r) {
            write_outputs(m_, op_.bias, first_panel, panels, totals + r * kPanel, kBlockRows * kPanel,
                          op_.out[block_start + r]);
          }
        }
      }
    }
  }

  template <int kCount>
  static void multiply_panels(const float* x, const float* const* weights, int64_t count, int64_t depth, float* totals,
                              bool accumulate) {
    if (count == kCount) return multiply_tile<kCount>(x, weights, depth, totals, accumulate);
    if constexpr (kCount > 1) multiply_panels<kCount - 1>(x, weights, count, depth, totals, accumulate);
  }

  template <int kCount>
  __attribute__((noinline)) static void multiply_tile(const float* x, const float* const* weights, int64_t depth,
                                                      float* totals, bool accumulate) {
    constexpr int kColumns = kCount * kVectorsPerPanel;
    const auto total = [&](int i) __attribute__((always_inline)) {
      const int r = i / kColumns, c = i % kColumns;
      return totals + (c / kVectorsPerPanel * kBlockRows + r) * kPanel + c % kVectorsPerPanel * kLanes;
    };
    Floats sums[kMaxRows * kColumns];
#pragma GCC unroll 32
    for (int i = 0; i < kMaxRows * kColumns; ++i) sums[i] = accumulate ? load(total(i)) : Floats{};
    for (int64_t k = 0; k < depth; k += kRun, x += kRun * kMaxRows) {
#pragma GCC unroll 8
      for (int step = 0; step < kRun; ++step) {
        if (step * kPanel < kRun * kMaxRows) __builtin_prefetch(x + 4 * kRun * kMaxRows + step * kPanel);
        Floats line[kColumns];
#pragma GCC unroll 16
        for (int c = 0; c < kColumns; ++c) {
          line[c] = load(weights[c / kVectorsPerPanel] + (k + step) * kPanel + c % kVectorsPerPanel * kLanes);
        }
#pragma GCC unroll 32
        for (int i = 0; i < kMaxRows * kColumns; ++i) {
          sums[i] = fma_in_place(splat(x[i / kColumns * kRun + step]), line[i % kColumns], sums[i]);
        }
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kMaxRows * kColumns; ++i) store(total(i), sums[i]);
  }

  const Linear& op_;
  const Matrix& m_;
  const int64_t rows_, block_rows_, blocks_;
  float* const copy_;
};

}  // namespace
}  // namespace firstlight
