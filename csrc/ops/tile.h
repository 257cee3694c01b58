// The one multiply that linear layers and attention are built from.
//
// A panel has 16 columns. Each output is a single chain of multiply-adds down one column, in
// order, with no sum across lanes. The chain is the same in a tile of any shape, so a row's bits
// do not depend on the rows around it.
#pragma once

#include "context.h"
#include "ops/vector.h"

namespace firstlight {
namespace {

constexpr int kPanel = 16;
constexpr int kVectorsPerPanel = kPanel / kLanes;
constexpr int kMaxPanels = 4;

// A tile keeps its sums and one line of weights in registers, beside one input and one constant.
constexpr int kMaxRows = std::min(6, (kRegisters - 2) / kVectorsPerPanel - 1);

constexpr int panels_for(int rows) {
  const int lines = rows == 1 ? 1 : rows + 1;  // a lone row uses each weight as it arrives
  int panels = kMaxPanels;
  while (panels > 1 && lines * panels * kVectorsPerPanel + 2 > kRegisters) panels /= 2;
  return panels;
}

// A format says how a panel is stored: each element holds kDepth consecutive weights of a column.
template <class T>
struct Plain {
  using Element = T;
  static constexpr int kDepth = 1;
  static constexpr bool kUnrolled = false;
  static constexpr bool kIsInMemory = false;
  static FL_INLINE Floats weights(const T* line, int) { return load(line); }
  static FL_INLINE Floats multiply_add(Floats x, Floats w, Floats sum) { return fma(x, w, sum); }
};

// For weights that are in a near cache already: 10% faster on Zen 3 then, and as much slower from memory.
struct CachedFloats : Plain<float> {
  static constexpr bool kUnrolled = true;
  static FL_INLINE Floats multiply_add(Floats x, Floats w, Floats sum) { return fma_in_place(x, w, sum); }
};

// For weights that are far larger than the caches.
template <class Format>
struct InMemory : Format {
  static constexpr bool kIsInMemory = true;
};

// Two bfloat16 in a word: a shift widens the first and a mask the second.
struct BfloatPairs : Plain<float> {
  using Element = uint32_t;
  static constexpr int kDepth = 2;
  static FL_INLINE Floats weights(const uint32_t* line, int which) {
    const Words pairs = read_as<Words>(line);
    return bits_as<Floats>(which == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
};

template <class Format>
struct Product {
  const float* x;  // [rows, depth]
  int64_t x_stride;
  const typename Format::Element* const* panels;
  int64_t line_stride;  // elements from one line of a panel to the next
  int64_t depth;
  float* out;  // [rows, 16 per panel]
  int64_t out_stride;
  bool accumulate;  // continue the sums that are in `out`
  Prefetch prefetch{};
};

template <class Format, int kRows, int kPanels>
__attribute__((noinline)) void multiply_tile(const Product<Format>& p, int64_t first_panel) {
  constexpr int kColumns = kPanels * kVectorsPerPanel;
  const float* const x = p.x;
  const int64_t x_stride = p.x_stride, line_stride = p.line_stride, depth = p.depth;
  const int64_t out_stride = p.out_stride;
  float* const out = p.out + first_panel * kPanel;
  const typename Format::Element* lines[kPanels];
  for (int i = 0; i < kPanels; ++i) lines[i] = p.panels[first_panel + i];

  // Every loop over the tile is unrolled by force: one left rolled sends the sums to memory.
  Floats sums[kRows][kColumns];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int r = i / kColumns, c = i % kColumns;
    sums[r][c] = p.accumulate ? load(out + r * out_stride + c * kLanes) : Floats{};
  }
  const auto step = [&](int64_t k, int which) __attribute__((always_inline)) {
    Floats weights[kColumns];
#pragma GCC unroll 16
    for (int c = 0; c < kColumns; ++c) {
      const auto* line = lines[c / kVectorsPerPanel] + c % kVectorsPerPanel * kLanes;
      weights[c] = Format::weights(line, which);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int r = i / kColumns, c = i % kColumns;
      sums[r][c] = Format::multiply_add(splat(x[r * x_stride + k]), weights[c], sums[r][c]);
    }
  };
  int64_t k = 0, ahead = p.prefetch.ahead;
  const int64_t lag = line_stride * sizeof(**lines) - (line_stride * sizeof(**lines) * p.prefetch.share >> 16);
  if constexpr (Format::kUnrolled) {
    for (; k + 4 <= depth; k += 4) {
#pragma GCC unroll 4
      for (int ahead = 0; ahead < 4; ++ahead) {
        step(k + ahead, 0);
#pragma GCC unroll 4
        for (int i = 0; i < kPanels; ++i) lines[i] += line_stride;
      }
    }
  }
  for (; k + Format::kDepth <= depth; k += Format::kDepth) {
    step(k, 0);
    if constexpr (Format::kIsInMemory) {
#pragma GCC unroll 4
      for (int i = 0; i < kPanels; ++i) __builtin_prefetch(reinterpret_cast<const char*>(lines[i]) + ahead);
      ahead -= lag;
    }
    if constexpr (Format::kDepth == 2) {
      asm("" : "+r"(lines[0]));  // reload the line: kept in registers, it would push out sums
      step(k + 1, 1);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kPanels; ++i) lines[i] += line_stride;
  }
  if (Format::kDepth == 2 && k < depth) step(k, 0);
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int r = i / kColumns, c = i % kColumns;
    store(out + r * out_stride + c * kLanes, sums[r][c]);
  }
}

template <class Format, int kRows, int kPanels = panels_for(kRows)>
FL_INLINE void multiply_panels(const Product<Format>& p, int64_t first, int64_t panels) {
  for (; first + kPanels <= panels; first += kPanels) multiply_tile<Format, kRows, kPanels>(p, first);
  if constexpr (kPanels > 1) multiply_panels<Format, kRows, kPanels / 2>(p, first, panels);
}

// At most kMaxRows rows, by any number of panels.
template <class Format, int kRows = kMaxRows>
void multiply(const Product<Format>& p, int64_t rows, int64_t panels) {
  if (rows == kRows) return multiply_panels<Format, kRows>(p, 0, panels);
  if constexpr (kRows > 1) multiply<Format, kRows - 1>(p, rows, panels);
}

template <class Format>
void multiply_packed(const PackedProduct& p) {
  const typename Format::Element* panels[kMaxPanels];
  for (int64_t i = 0; i < p.count; ++i) {
    panels[i] = reinterpret_cast<const typename Format::Element*>(p.panels + i * p.panel_bytes);
  }
  multiply<InMemory<Format>>(
      {p.x.data, p.x.stride, panels, kPanel, p.depth, p.out.data, p.out.stride, false, p.prefetch}, p.rows, p.count);
}

// A lone tile fetches just ahead of itself, unless its panels are too short for that. Several tiles share the fetching
// of the next panels, so that memory and arithmetic overlap.
inline Prefetch prefetch_for(int64_t panel_bytes, int64_t panels, int64_t tile, int64_t tiles) {
  constexpr int64_t kShortPanelBytes = 8192;  // on Zen 3
  if (tiles == 1 && panel_bytes > kShortPanelBytes) return {};
  return {panels * panel_bytes + tile * panel_bytes / tiles, Prefetch{}.share / tiles};
}

// The height, in whole tiles, of the fewest nearly equal blocks of about `most` rows at most.
constexpr int64_t even_share(int64_t rows, int64_t most) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), kMaxRows);
}

// Brings memory into the L2 cache, a share before each tile of some rows, for the tiles after those.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const void* start, int64_t bytes, int64_t rows)
      : next_(static_cast<const char*>(start)), lines_(ceil_div(bytes, kLineBytes * ceil_div(rows, kMaxRows))) {}

  FL_INLINE void advance() {
    for (int64_t line = 0; line < lines_; ++line, next_ += kLineBytes) __builtin_prefetch(next_, 0, 2);
  }

 private:
  static constexpr int64_t kLineBytes = 64;
  const char* next_;
  int64_t lines_;
};

// Calls body(first, count) on tiles of nearly equal height: a short last tile would run slowly.
template <class Body>
FL_INLINE void for_row_tiles(int64_t rows, const Body& body) {
  const int tiles = static_cast<int>(ceil_div(rows, kMaxRows));
  const int height = static_cast<int>(rows) / tiles, taller = static_cast<int>(rows) % tiles;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int count = height + (tile < taller);
    body(first, count);
    first += count;
  }
}

}  // namespace
}  // namespace firstlight
