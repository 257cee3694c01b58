// A few rows times panels of the KV cache, read where they lie, as in decoding.
//
// Each output is the same chain of multiply-adds as in tile.h. The tiles differ: they are wider, and each step asks
// for as much of the pages that come next as it reads of these.
#pragma once

#include "ops/kv_cache.h"

namespace firstlight {
namespace {

// Pages that are read side by side. Zen 3 reads scattered blocks at half its bandwidth one by one, and at nine tenths
// of it four at a time, each front to back.
constexpr int kStreams = 4;
constexpr int64_t kCacheLine = 64;

FL_INLINE void prefetch_to_l2(const char* line) { __builtin_prefetch(line, 0, 2); }

// The pages that are read next, and how far they have been fetched.
struct NextPages {
  const char* pages[kStreams];
  int64_t bytes;  // of each
  int64_t fetched = 0;

  FL_INLINE void fetch(int64_t more) {
    for (const int64_t end = std::min(bytes, fetched + more); fetched < end; fetched += kCacheLine) {
      for (const char* page : pages) prefetch_to_l2(page + fetched);
    }
  }
};

template <class T>
struct LeafProduct {
  Rows x;
  const T* const* panels;
  int64_t line_stride;
  int64_t depth;
  Rows out;
  bool accumulate;
  NextPages* next;
  int64_t passes;  // that tiles of other rows and this one make over the panels
};

// Beside its sums, a tile keeps either its inputs or a line of weights in registers, and one of the other.
constexpr bool tile_fits(int rows, int panels) {
  const int columns = panels * kVectorsPerPanel;
  return rows * columns + std::min(rows, columns) + 1 <= kRegisters;
}

constexpr int widest_tile(int rows, int panels = kMaxPanels) {
  return panels == 1 || tile_fits(rows, panels) ? panels : widest_tile(rows, panels / 2);
}

template <class T, int kRows, int kPanels>
__attribute__((noinline)) void multiply_leaf_tile(const LeafProduct<T>& p, int64_t first_panel) {
  constexpr int kColumns = kPanels * kVectorsPerPanel;
  const Rows x = p.x, out{p.out.data + first_panel * kPanel, p.out.stride};
  const int64_t line_stride = p.line_stride, depth = p.depth;
  const T* lines[kPanels];
  for (int i = 0; i < kPanels; ++i) lines[i] = p.panels[first_panel + i];
  constexpr uint32_t kStepBytes = kPanels * kPanel * sizeof(T), kFetches = ceil_div(kStepBytes, kCacheLine);
  const char* const* const next = p.next->pages;
  const int64_t advance = kStepBytes / kStreams / static_cast<uint32_t>(p.passes);
  int64_t fetched = p.next->fetched;
  p.next->fetched += depth * advance;

  Floats sums[kRows * kColumns];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kColumns; ++i) {
    sums[i] = p.accumulate ? load(out[i / kColumns] + i % kColumns * kLanes) : Floats{};
  }
  for (int64_t k = 0, at = 0; k < depth; ++k, at += line_stride, fetched += advance) {
#pragma GCC unroll 4
    for (uint32_t i = 0; i < kFetches; ++i) prefetch_to_l2(next[(k * kFetches + i) & (kStreams - 1)] + fetched);
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int r = kRows < kColumns ? i % kRows : i / kColumns, c = kRows < kColumns ? i / kRows : i % kColumns;
      const Floats weights = load(lines[c / kVectorsPerPanel] + at + c % kVectorsPerPanel * kLanes);
      sums[r * kColumns + c] = fma_in_place(splat(x[r][k]), weights, sums[r * kColumns + c]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kColumns; ++i) store(out[i / kColumns] + i % kColumns * kLanes, sums[i]);
}

template <class T, int kRows, int kPanels = widest_tile(kRows)>
FL_INLINE void multiply_leaf_panels(const LeafProduct<T>& p, int64_t first, int64_t panels) {
  for (; first + kPanels <= panels; first += kPanels) multiply_leaf_tile<T, kRows, kPanels>(p, first);
  if constexpr (kPanels > 1) multiply_leaf_panels<T, kRows, kPanels / 2>(p, first, panels);
}

// At most kMaxRows rows, by any number of panels.
template <class T, int kRows = kMaxRows>
FL_INLINE void multiply_leaves(const LeafProduct<T>& p, int64_t rows, int64_t panels) {
  if (rows == kRows) return multiply_leaf_panels<T, kRows>(p, 0, panels);
  if constexpr (kRows > 1) multiply_leaves<T, kRows - 1>(p, rows, panels);
}

}  // namespace
}  // namespace firstlight
