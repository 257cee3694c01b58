// Adds to each row of a projection's output the low-rank product of that row's own adapter.
//
// Rows are grouped by adapter, wherever they lie, so a tile reads an adapter's weights once. A task takes one tile
// through both factors of one part, and so the operation is a single parallel loop. Every sum is a chain of
// ops/tile.h, so a row's bits do not depend on its neighbours or their adapters.
#pragma once

#include "ops/matrix.h"

namespace firstlight {
namespace {

// Rows that have the same adapter.
struct AdapterTile {
  const int32_t* rows;  // in order
  int64_t height;

  bool is_contiguous() const { return rows[height - 1] - rows[0] == height - 1; }
};

inline MultiplyPacked multiply_for(Dtype dtype) {
  return dtype == kBfloat16  ? multiply_packed<BfloatPairs>
         : dtype == kFloat16 ? multiply_packed<Plain<Half>>
                             : multiply_packed<Plain<float>>;
}

// Calls take(first, count, sums) for each few panels of the matrix's outputs.
template <class Take>
FL_INLINE void multiply_factor(const Matrix& m, Rows x, int64_t height, Prefetch prefetch, const Take& take) {
  constexpr int64_t kPitch = kMaxPanels * kPanel;
  const MultiplyPacked multiply = multiply_for(m.dtype);
  const int64_t panel_bytes = panel_elements(m) * size_of(m.dtype);
  alignas(64) float sums[kMaxRows * kPitch];
  for (int64_t first = 0; first < m.outputs; first += kPitch) {
    const int64_t count = std::min(kPitch, m.outputs - first);
    const char* panels = static_cast<const char*>(m.data) + first / kPanel * panel_bytes;
    multiply({x, height, m.inputs, panels, panel_bytes, ceil_div(count, kPanel), {sums, kPitch}, prefetch});
    take(first, count, Rows{sums, kPitch});
  }
}

// `spare` has room for a tile's inputs.
inline void add_low_rank(const AddAdapters& op, const LowRank& part, const AdapterTile& tile, float* spare) {
  Rows x{op.x[tile.rows[0]], op.x.stride};
  if (!tile.is_contiguous()) {
    x = {spare, part.down.inputs};
    for (int64_t r = 0; r < tile.height; ++r) std::copy_n(op.x[tile.rows[r]], x.stride, x[r]);
  }
  alignas(64) float values[kMaxRows * kMaxAdapterRank];
  const Rows narrow{values, round_up(part.down.outputs, kPanel)};
  const Floats scale = splat(static_cast<float>(part.scale));
  // Both factors are too short to get memory up to speed, so the second is fetched while the first is read. That saves
  // 14% of a decode step's adapters on Zen 3.
  const Prefetch of_up{static_cast<const char*>(part.up.data) - static_cast<const char*>(part.down.data)};
  const Prefetch of_next_panels{kMaxPanels * panel_elements(part.up) * size_of(part.up.dtype)};
  multiply_factor(part.down, x, tile.height, of_up, [&](int64_t first, int64_t count, Rows sums) {
    for (int64_t r = 0; r < tile.height; ++r) {
      for (int64_t i = 0; i < count; i += kLanes) store(narrow[r] + first + i, load(sums[r] + i) * scale);
    }
  });
  multiply_factor(part.up, narrow, tile.height, of_next_panels, [&](int64_t first, int64_t count, Rows sums) {
    for (int64_t r = 0; r < tile.height; ++r) {
      float* out = op.out[tile.rows[r]] + part.first_output + first;
      map(out, count, [](Floats y, Floats change) { return y + change; }, out, sums[r]);
    }
  });
}

inline void add_adapters(Context& context, const AddAdapters& op, int64_t rows) {
  int32_t* const order = context.indices.get<int32_t>(rows);
  int64_t count = 0;
  for (int32_t row = 0; row < rows; ++row) {
    if (op.slots[row] >= 0) order[count++] = row;
  }
  if (count == 0) return;
  const auto comes_first = [&](int32_t a, int32_t b) {
    return op.slots[a] != op.slots[b] ? op.slots[a] < op.slots[b] : a < b;
  };
  if (!std::is_sorted(order, order + count, comes_first)) std::sort(order, order + count, comes_first);

  struct Task {
    AdapterTile tile;
    const LowRank* part;
  };
  Task* const tasks = context.tasks.get<Task>(count * op.parts);
  int64_t num_tasks = 0;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    const int32_t slot = op.slots[order[begin]];
    while (end < count && op.slots[order[end]] == slot) ++end;
    for_row_tiles(end - begin, [&](int64_t offset, int64_t height) {
      for (const LowRank* part = op.table + slot * op.parts; part < op.table + (slot + 1) * op.parts; ++part) {
        if (part->down.outputs) tasks[num_tasks++] = {{order + begin + offset, height}, part};
      }
    });
  }
  if (num_tasks == 0) return;
  const int64_t spare_floats = round_up(kMaxRows * tasks[0].part->down.inputs, kPanel);
  float* const spare = context.per_thread.get<float>(context.pool.size() * spare_floats);
  context.pool.for_ranges(num_tasks, 4 * op.parts, [&](int64_t begin, int64_t end, int thread) {
    float* const own = spare + thread * spare_floats;
    for (int64_t i = begin; i < end; ++i) add_low_rank(op, *tasks[i].part, tasks[i].tile, own);
  });
}

}  // namespace
}  // namespace firstlight
