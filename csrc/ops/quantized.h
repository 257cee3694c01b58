// Products of quantized weights with float inputs.
//
// Each group is one chain of multiply-adds with the bare codes, which starts from
// -zero * (the sum of the group's inputs). The groups are then scaled and added in order. A few
// rows decode the codes as they go. More rows share a decoded copy, and run the same chains on it.
#pragma once

#include "ops/codes.h"

namespace firstlight {
namespace {

// Inputs are prepared as [group][row][input_pitch]: scaled for the decoder, and then minus their sum.
inline int64_t input_pitch(const Groups& groups) { return round_up(groups.depth + 1, kLanes); }

template <class Decoder>
void prepare_quantized(const Matrix& m, const float* x, int64_t row, int64_t rows, float* prepared) {
  const Groups groups(m);
  const int64_t pitch = input_pitch(groups);
  float factors[kPanel];
#pragma GCC unroll 16
  for (int i = 0; i < kPanel; ++i) factors[i] = Decoder::input_factor(i % Decoder::kDepth);
  for (int64_t g = 0; g < groups.count; ++g) {
    const int64_t first = g * m.group_size, count = std::min(m.group_size, m.inputs - first);
    float gathered[kMaxGroup];
    if (m.order) {
      for (int64_t k = 0; k < count; ++k) gathered[k] = x[m.order[first + k]];
    }
    const float* from = m.order ? gathered : x + first;
    float* to = prepared + (g * rows + row) * pitch;
    Floats sum{};
    for (int64_t k = 0; k < groups.depth; k += kLanes) {
      const Floats inputs = k < count ? load_up_to(from + k, count - k) : Floats{};
      store(to + k, inputs * load(factors + k % kPanel));
      sum += inputs;
    }
    if (Decoder::kHasZero) to[groups.depth] = -sum_lanes(sum) * Decoder::kSumFactor;
  }
}

// Some consecutive groups of some consecutive panels.
struct Slab {
  const uint8_t* data;
  int64_t panel_bytes;
  Groups groups;
  Dtype scale_dtype;
  bool zero_points;
  float middle;  // the zero, if there are no zero points
};

FL_INLINE Floats load_zeros(const Slab& slab, const uint8_t* group, int vector) {
  return slab.zero_points ? load_bytes(group + slab.groups.zeros_at + vector * kLanes) : splat(slab.middle);
}

// The decoder of a copy that is already decoded.
template <bool kZero>
struct Decoded {
  static constexpr int kDepth = 2;
  static constexpr int kBytes = kDepth * sizeof(Line);
  static constexpr bool kHasZero = kZero;

  static FL_INLINE void decode(const uint8_t* step, int input, Line& line) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectorsPerPanel; ++v) {
      line[v] = read_as<Floats>(step + input * sizeof(Line) + v * sizeof(Floats));
    }
  }
};

struct GroupInputs {
  const float* x;
  int64_t row_pitch;
  int64_t group_pitch;
};

// Adds the slab's share to `totals`, which is [kRows, kTotalsPitch].
template <class Decoder, int kRows, int kPanels>
__attribute__((noinline)) void multiply_groups(const Slab& slab, const GroupInputs& in, int64_t first_panel,
                                               float* totals) {
  constexpr int kColumns = kPanels * kVectorsPerPanel;
  constexpr bool kIsCopy = Decoder::kBytes != kStepBytes;
  const int64_t depth = slab.groups.depth, pitch = in.row_pitch, panel_bytes = slab.panel_bytes;
  for (int64_t g = 0; g < slab.groups.count; ++g) {
    const uint8_t* const group = slab.data + first_panel * panel_bytes + g * slab.groups.bytes;
    const float* x = in.x + g * in.group_pitch;
    Floats sums[kRows][kColumns];
#pragma GCC unroll 16
    for (int c = 0; c < kColumns; ++c) {
      const uint8_t* header = group + c / kVectorsPerPanel * panel_bytes;
      const Floats zeros = Decoder::kHasZero ? load_zeros(slab, header, c % kVectorsPerPanel) : Floats{};
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) sums[r][c] = Decoder::kHasZero ? zeros * x[r * pitch + depth] : Floats{};
    }
    const uint8_t* step = group + slab.groups.steps_at;
    const float* next_tile = x + kRows * pitch;
    for (const float* const end = x + depth; x < end; x += Decoder::kDepth, step += Decoder::kBytes) {
      if constexpr (kIsCopy) {
        __builtin_prefetch(next_tile);
        next_tile += kPanel;
      }
#pragma GCC unroll 8
      for (int input = 0; input < Decoder::kDepth; ++input) {
#pragma GCC unroll 4
        for (int p = 0; p < kPanels; ++p) {
          if (input == 0 && !kIsCopy) __builtin_prefetch(step + p * panel_bytes + kPrefetchBytes);
          Line line;
          Decoder::decode(step + p * panel_bytes, input, line);
#pragma GCC unroll 32
          for (int i = 0; i < kRows * kVectorsPerPanel; ++i) {
            const int r = i / kVectorsPerPanel, v = i % kVectorsPerPanel;
            Floats& sum = sums[r][p * kVectorsPerPanel + v];
            sum = fma(splat(x[r * pitch + input]), line[v], sum);
          }
        }
        asm("" : "+r"(step));  // reload the codes: kept in registers, they would push out sums
      }
    }
#pragma GCC unroll 16
    for (int c = 0; c < kColumns; ++c) {
      const Floats scales =
          load_as(slab.scale_dtype, group + c / kVectorsPerPanel * panel_bytes, c % kVectorsPerPanel * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        float* total = totals + r * kTotalsPitch + first_panel * kPanel + c * kLanes;
        store(total, fma(sums[r][c], scales, load(total)));
      }
    }
  }
}

// Tiles are as wide as the registers allow. Few narrower ones are compiled, for what is left over.
template <class Decoder, int kRows, int kPanels = panels_for(kRows)>
FL_INLINE void multiply_slab_panels(const Slab& slab, const GroupInputs& in, int64_t first, int64_t panels,
                                    float* totals) {
  for (; first + kPanels <= panels; first += kPanels) multiply_groups<Decoder, kRows, kPanels>(slab, in, first, totals);
  if constexpr (kPanels > 1) {
    multiply_slab_panels<Decoder, kRows, kRows == 1 ? kPanels / 2 : 1>(slab, in, first, panels, totals);
  }
}

template <class Decoder, int kRows>
void multiply_slab(const Slab& slab, const GroupInputs& in, int64_t rows, int64_t panels, float* totals) {
  if (rows == kRows) return multiply_slab_panels<Decoder, kRows>(slab, in, 0, panels, totals);
  if constexpr (kRows > 1) multiply_slab<Decoder, kRows - 1>(slab, in, rows, panels, totals);
}

constexpr int kMaxDirectRows = std::min(4, kMaxRows);
// A decoded copy is as wide as a tile, and about fills half the L1 cache.
constexpr int kDecodedPanels = panels_for(kMaxRows);
constexpr int64_t kDecodedDepth = kWidenedDepth;
constexpr int64_t kDecodedHeader = 2 * sizeof(Line);  // has room for any scales and zero points
constexpr int64_t kDecodedPanelBytes = kDecodedDepth * sizeof(Line) + kDecodedDepth / 8 * kDecodedHeader;
constexpr int64_t kDecodedBytes = kDecodedPanels * kDecodedPanelBytes;

template <class Decoder>
Slab decode_slab(const Slab& from, int64_t panels, uint8_t* to) {
  Slab slab = from;
  slab.data = to;
  slab.panel_bytes = kDecodedPanelBytes;
  slab.groups.steps_at = kDecodedHeader;
  slab.groups.bytes = kDecodedHeader + from.groups.depth * sizeof(Line);
  for (int64_t p = 0; p < panels; ++p) {
    for (int64_t g = 0; g < from.groups.count; ++g) {
      const uint8_t* group = from.data + p * from.panel_bytes + g * from.groups.bytes;
      uint8_t* copy = to + p * slab.panel_bytes + g * slab.groups.bytes;
      for (int64_t i = 0; i < from.groups.steps_at; i += kPanel) std::memcpy(copy + i, group + i, kPanel);
      float* lines = reinterpret_cast<float*>(copy + kDecodedHeader);
      for (const uint8_t* step = group + from.groups.steps_at; step < group + from.groups.bytes; step += kStepBytes) {
        __builtin_prefetch(step + from.groups.count * from.groups.bytes);  // the next slab
#pragma GCC unroll 8
        for (int input = 0; input < Decoder::kDepth; ++input, lines += kPanel) {
          Line line;
          Decoder::decode(step, input, line);
#pragma GCC unroll 4
          for (int v = 0; v < kVectorsPerPanel; ++v) store(lines + v * kLanes, line[v]);
        }
      }
    }
  }
  return slab;
}

template <bool kHasZero>
__attribute__((noinline)) void multiply_decoded(const Slab& slab, const GroupInputs& in, int64_t rows, int64_t panels,
                                                float* totals) {
  for_row_tiles(rows, [&](int64_t row, int64_t height) {
    multiply_slab<Decoded<kHasZero>, kMaxRows>(slab, {in.x + row * in.row_pitch, in.row_pitch, in.group_pitch}, height,
                                               panels, totals + row * kTotalsPitch);
  });
}

// Fills `totals`, which is [rows, kTotalsPitch]. `spare` has kDecodedBytes.
template <class Decoder>
void multiply_quantized(const Matrix& m, int64_t first_panel, int64_t panels, const GroupInputs& in, int64_t rows,
                        float* totals, uint8_t* spare) {
  const Groups groups(m);
  const int64_t panel_bytes = groups.count * groups.bytes;
  const Slab whole{static_cast<const uint8_t*>(m.data) + first_panel * panel_bytes, panel_bytes, groups, m.dtype,
                   m.shift == kZeroPoints, m.codes == kInt4 ? 8.0f : 128.0f};
  std::fill_n(totals, rows * kTotalsPitch, 0.0f);
  if (rows <= kMaxDirectRows) {
    multiply_slab<Decoder, kMaxDirectRows>(whole, in, rows, panels, totals);
  } else {
    const int64_t at_once = kDecodedDepth / groups.depth;
    for (int64_t g = 0; g < groups.count; g += at_once) {
      for (int64_t p = 0; p < panels; p += kDecodedPanels) {
        Slab part = whole;
        part.data += p * panel_bytes + g * groups.bytes;
        part.groups.count = std::min(at_once, groups.count - g);
        const int64_t count = std::min<int64_t>(kDecodedPanels, panels - p);
        multiply_decoded<Decoder::kHasZero>(decode_slab<Decoder>(part, count, spare),
                                            {in.x + g * in.group_pitch, in.row_pitch, in.group_pitch}, rows, count,
                                            totals + p * kPanel);
      }
    }
  }
  map(totals, rows * kTotalsPitch, [](Floats total) { return total * (1 / Decoder::kSumFactor); }, totals);
}

}  // namespace
}  // namespace firstlight
