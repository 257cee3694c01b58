// The layout of weights that are not quantized: writing rows into it and reading them back.
//
//   float32, float16:  [panel][input][16 outputs]
//   bfloat16:          [panel][input / 2][16 outputs][2 inputs]
//
// Outputs are padded to whole panels and inputs to an even count. In a gated matrix the panels
// alternate gate, up, gate, up, so one tile holds both halves of an activation.
#pragma once

#include <type_traits>

#include "context.h"
#include "ops/tile.h"

namespace firstlight {
namespace {

constexpr int kStepBytes = 4 * kPanel;  // quantized weights lie in steps of a word for each output
constexpr int64_t kTotalsPitch = kMaxPanels * kPanel;

FL_INLINE Floats load_as(Dtype dtype, const void* array, int64_t first) {
  if (dtype == kFloat32) return load(static_cast<const float*>(array) + first);
  if (dtype == kFloat16) return load(static_cast<const Half*>(array) + first);
  return load(static_cast<const Bfloat*>(array) + first);
}

FL_INLINE Floats load_bytes(const uint8_t* p) {
  return __builtin_convertvector(bits_as<Ints>(widen(read_as<Bytes>(p))), Floats);
}

inline int64_t panel_elements(const Matrix& m) { return round_up(m.inputs, 2) * kPanel; }

inline int64_t count_panels(const Matrix& m) { return ceil_div(m.outputs, kPanel) * (m.gated ? 2 : 1); }

// Where a stored row is.
struct Column {
  Column(const Matrix& m, int64_t row)
      : panel(m.gated ? row % m.outputs / kPanel * 2 + row / m.outputs : row / kPanel),
        lane(row % m.outputs % kPanel) {}

  int64_t panel;
  int64_t lane;
};

// One stored row, indexed by input.
template <class T>
class PackedRow {
 public:
  PackedRow(const Matrix& m, int64_t row) {
    const Column column(m, row);
    first_ = static_cast<T*>(m.data) + column.panel * panel_elements(m) + column.lane * kDepth;
  }
  T& operator[](uint64_t k) const { return first_[k / kDepth * kDepth * kPanel + k % kDepth]; }

 private:
  static constexpr int kDepth = std::is_same_v<T, Bfloat> ? 2 : 1;
  T* first_;
};

inline void pack(Context& context, const Pack& op, int64_t rows) {
  with_type(op.matrix.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t inputs = op.matrix.inputs;
    context.pool.for_each(rows, 4 * kPanel, [&](int64_t row, int) {
      const PackedRow<T> to(op.matrix, op.first_row + row);
      const T* from = static_cast<const T*>(op.values) + row * inputs;
      for (int64_t k = 0; k < inputs; ++k) to[k] = from[k];
    });
  });
}

// Inputs of a tile's panels whose weights, as float32, stay in the L1 cache.
constexpr int64_t kWidenedDepth = std::max(kMaxGroup, int64_t{256} / panels_for(kMaxRows));

template <class Format>
const float* widen_lines(const typename Format::Element* lines, int64_t depth, float* to) {
  for (int64_t k = 0; k < depth; k += Format::kDepth, lines += kPanel) {
    __builtin_prefetch(lines + kWidenedDepth / Format::kDepth * kPanel);  // the next lines to be widened
#pragma GCC unroll 8
    for (int i = 0; i < Format::kDepth * kVectorsPerPanel; ++i) {
      store(to + k * kPanel + i * kLanes, Format::weights(lines + i % kVectorsPerPanel * kLanes, i / kVectorsPerPanel));
    }
  }
  return to;
}

FL_INLINE void prefetch_outputs(const Matrix& m, int64_t first_panel, int64_t panels, float* out) {
  for (int64_t p = first_panel >> m.gated; p < (first_panel + panels) >> m.gated; ++p) {
    __builtin_prefetch(out + p * kPanel, 1);
  }
}

// Applies the bias and the gate to one row's sums of some panels, which are `pitch` apart.
FL_INLINE void write_outputs(const Matrix& m, const float* bias, int64_t first_panel, int64_t panels, const float* sums,
                             int64_t pitch, float* out) {
  const int halves = m.gated ? 2 : 1;
  const int64_t first = (first_panel >> m.gated) * kPanel;
  const int64_t count = std::min((panels >> m.gated) * kPanel, m.outputs - first);
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto biased = [&](int half) {
      const Floats y = load(sums + (i / kPanel * halves + half) * pitch + i % kPanel);
      return bias ? y + load_up_to(bias + half * m.outputs + first + i, count - i) : y;
    };
    store_up_to(out + first + i, count - i, m.gated ? silu(biased(0)) * biased(1) : biased(0));
  }
}

inline void embed(Context& context, const Embed& op, int64_t rows) {
  with_type(op.matrix.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t width = op.matrix.inputs;
    context.pool.for_each(rows, 4, [&](int64_t row, int) {
      const PackedRow<T> from(op.matrix, op.token_ids[row]);
      for (int64_t k = 0; k < width; k += kLanes) {
        T gathered[kLanes] = {};
        for (int64_t i = 0; i < kLanes && k + i < width; ++i) gathered[i] = from[k + i];
        store_up_to(op.out + row * width + k, width - k, load(gathered));
      }
    });
  });
}

}  // namespace
}  // namespace firstlight
