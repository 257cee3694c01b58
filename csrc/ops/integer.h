// Products of quantized weights with inputs that are rounded to integers, each row on its own.
//
// 8-bit codes meet 16-bit inputs, in one unit for the row: without VNNI, that is as fast as 8-bit inputs, whose sums
// in pairs could overflow. Narrower codes meet 8-bit inputs, and each run has its own whole multiple of the row's unit.
// Call the inputs that share one integer sum a stretch: a group for 8-bit codes, and otherwise a run. Those sums are
// exact, and are scaled and added in order, so a row's bits depend on no tile, and VNNI changes none.
//
// The rung defines Dots, with
//
//   add_shorts(sum, codes, inputs)   two products of 16 bits into each word
//   add_bytes(sum, codes, inputs)    four of an unsigned and a signed byte into each word, whole or as two halves
//   start(first, second)             a word of add_bytes that holds these halves
//   multiplier(n), finish(sum, it)   n times the total of each word
//   kSplitsShorts                    see integer_passes.h
#pragma once

#include <new>

#include "ops/integer_passes.h"

namespace firstlight {
namespace {

// Comes before each stretch of a row's rounded inputs.
struct Stretch {
  int32_t start;  // cancels the middle code
  int32_t multiplier;
  float sum;  // of the inputs, in the row's unit
};

constexpr float kMaxShort = 32767, kMaxByte = 127;

// Rounded inputs lie as [tile][stretch][row], and the rows' units follow.
template <class Codes>
struct RoundedInputs {
  static constexpr bool kIsWide = Codes::kBits == 8;
  static constexpr bool kIsSplit = kIsWide && Dots::kSplitsShorts;  // a stretch's high bytes, then its low ones
  using Input = std::conditional_t<kIsWide, int16_t, int8_t>;

  RoundedInputs(const Matrix& m, int64_t rows)
      : depth(kIsWide ? m.group_size : Codes::kRun),
        stretches(round_up(m.inputs, m.group_size) / depth),
        pitch(sizeof(Stretch) + depth * sizeof(Input)),
        height(ceil_div(rows, ceil_div(rows, kMaxRows))),
        units_at(round_up(rows, height) * stretches * pitch) {}

  int64_t row_at(int64_t row) const { return (row / height * height * stretches + row % height) * pitch; }

  int64_t depth, stretches, pitch, height, units_at;
};

// In floats. More rows never take less.
inline int64_t rounded_size(const Matrix& m, int64_t rows) {
  return with_integer_codes(m, [&](auto format) {
    return RoundedInputs<decltype(format)>(m, round_up(rows, kMaxRows)).units_at / 4 + rows;
  });
}

template <class Codes>
void round_row(const Matrix& m, const float* x, int64_t row, int64_t rows, float* spare, uint8_t* rounded) {
  using Inputs = RoundedInputs<Codes>;
  const Inputs in(m, rows);
  const int64_t padded = in.stretches * in.depth;
  if (m.order || padded > m.inputs) {
    for (int64_t k = 0; k < m.inputs; ++k) spare[k] = x[m.order ? m.order[k] : k];
    std::fill(spare + m.inputs, spare + padded, 0.0f);
    x = spare;
  }
  const float peak = largest_magnitude(x, padded), per_peak = kMaxShort / std::max(peak, 0x1p-100f);
  write_as(rounded + in.units_at + row * sizeof(float), peak / (Inputs::kIsWide ? kMaxShort : kMaxShort * kMaxByte));

  constexpr float kShifter = 0x1.8p23f;  // adding it rounds to an integer in the low bits
  const auto add = [](auto a, auto b) { return a + b; };
  uint8_t* to = rounded + in.row_at(row);
  for (int64_t s = 0; s < in.stretches; ++s, to += in.height * in.pitch) {
    float multiple = 1, factor = per_peak;
    if constexpr (!Inputs::kIsWide) {
      multiple = std::min(kMaxShort, largest_magnitude(x, Codes::kRun) * per_peak + kShifter - (kShifter - 1));
      factor = per_peak * kMaxByte / multiple;
    }
    Words sums{};
    uint32_t lows = 0;
    for (int64_t k = 0; k < in.depth; k += Codes::kRun, x += Codes::kRun) {
      uint32_t words[Codes::kRun];
      typename Inputs::Input inputs[Codes::kRun];
      for (int i = 0; i < Codes::kRun; i += kLanes) {
        const Words whole = bits_as<Words>(load(x + i) * factor + kShifter) - bits_as<uint32_t>(kShifter);
        write_as(words + i, whole);
        sums += whole;
      }
#pragma GCC unroll 1  // unrolled, it is not vectorised
      for (int i = 0; i < Codes::kRun; ++i) inputs[i] = words[i];
      if constexpr (Inputs::kIsSplit) {
        lows += split_shorts<Codes>(inputs, to + sizeof(Stretch) + k, to + sizeof(Stretch) + in.depth + k);
      } else {
        std::memcpy(to + sizeof(Stretch) + k * sizeof(*inputs), inputs, sizeof inputs);
      }
    }
    const auto four = fold_to_four<uint32_t>(sums, add);
    const uint32_t first = four[0] + four[1], second = four[2] + four[3], minus = -Codes::kMiddle;
    const int32_t start = Inputs::kIsSplit  ? minus * lows
                          : Inputs::kIsWide ? minus * (first + second)
                                            : Dots::start(minus * first, minus * second);
    new (to) Stretch{start, Dots::multiplier(multiple), static_cast<int32_t>(first + second) * multiple};
  }
}

template <class Codes>
struct IntegerTile {
  IntegerGroups<Codes> groups;
  int64_t panel_bytes;
  const uint8_t* inputs;
  int64_t row_pitch, stretch_pitch;
  float* totals;          // [kMaxRows, kTotalsPitch]
  int64_t ahead;          // from a panel's start, where to begin prefetching
  int64_t ahead_per_run;  // the bytes that this tile prefetches while it multiplies a run
};

template <class Codes, int kRows, int kPanels>
__attribute__((noinline)) void multiply_integer_tile(const IntegerTile<Codes>& tile, const uint8_t* group,
                                                     float* totals) {
  constexpr int kColumns = kPanels * kVectorsPerPanel;
  constexpr bool kIsWide = RoundedInputs<Codes>::kIsWide, kIsSplit = RoundedInputs<Codes>::kIsSplit;
  const IntegerGroups<Codes>& groups = tile.groups;
  const int64_t panel_bytes = tile.panel_bytes;
  const int64_t pitch = kIsWide ? tile.row_pitch : sizeof(Stretch) + Codes::kRun;
  const auto word = [&](const uint8_t* x, int r, int64_t at) { return Ints{} + read_as<int32_t>(x + r * pitch + at); };
  const auto total = [&](int r, int c) { return totals + r * kTotalsPitch + c * kLanes; };
  const auto header = [&](int c) { return group + c / kVectorsPerPanel * panel_bytes; };
  const uint8_t *stretch = tile.inputs, *ahead = group + tile.ahead;

#pragma GCC unroll 32
  for (int i = 0; i < kRows * kColumns; ++i) store(total(i / kColumns, i % kColumns), Floats{});
  for (int64_t g = 0; g < groups.count; ++g, group += groups.bytes) {
    const uint8_t *run = group + groups.runs_at, *const end = group + groups.bytes;
    for (; run < end; stretch += tile.stretch_pitch) {
      Ints sums[kRows][kColumns];
      const uint8_t* x = stretch + sizeof(Stretch);
      const auto go_over = [&](auto pass) __attribute__((always_inline)) {
        using Pass = decltype(pass);
        do {
#pragma GCC unroll 64
          for (int i = 0; i < Pass::kRunBytes / 4 * kPanels; ++i) {
            const int part = i / kPanels, p = i % kPanels;
            Ints codes[kVectorsPerPanel];
#pragma GCC unroll 4
            for (int v = 0; v < kVectorsPerPanel; ++v) {
              codes[v] = Pass::codes(run + p * panel_bytes + v * sizeof(Words), part);
            }
#pragma GCC unroll 32
            for (int j = 0; j < kRows * kVectorsPerPanel; ++j) {
              const int r = j / kVectorsPerPanel, v = j % kVectorsPerPanel;
              Ints &sum = sums[r][p * kVectorsPerPanel + v], inputs = word(x, r, 4 * part);
              sum = Pass::add(sum, codes[v], inputs);
            }
            if (Pass::kIsFirst && part * kStepBytes <= Codes::kRunBytes) {
              __builtin_prefetch(ahead + p * panel_bytes + part * kStepBytes);
            }
            if (kRows > 2) asm volatile("" : "+r"(run));  // reload the codes: in registers, they would push out sums
          }
          run += Codes::kRunBytes, x += Pass::kRunBytes, ahead += Pass::kIsFirst ? tile.ahead_per_run : 0;
        } while (kIsWide && run < end);
      };
      if constexpr (kIsSplit) {
#pragma GCC unroll 32
        for (int i = 0; i < kRows * kColumns; ++i) sums[i / kColumns][i % kColumns] = Ints{};
        go_over(HighBytes<Codes, Dots>{});
        run = group + groups.runs_at;
      }
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kColumns; ++i) {
        Ints &sum = sums[i / kColumns][i % kColumns], start = word(stretch, i / kColumns, offsetof(Stretch, start));
        sum = kIsSplit ? Ints((Words(sum) << 8) + Words(start)) : start;
      }
      go_over(std::conditional_t<kIsSplit, LowBytes<Codes, Dots>, WholeInputs<Codes, Dots>>{});

      Floats scales[kColumns];
      with_type(groups.dtype, [&](auto type) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int c = 0; c < kColumns; ++c) {
          scales[c] = load(reinterpret_cast<const decltype(type)*>(header(c)) + c % kVectorsPerPanel * kLanes);
        }
      });
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int r = i / kColumns, c = i % kColumns;
        const Floats sum = kIsWide ? __builtin_convertvector(sums[r][c], Floats)
                                   : Dots::finish(sums[r][c], word(stretch, r, offsetof(Stretch, multiplier)));
        store(total(r, c), fma(sum, scales[c], load(total(r, c))));
      }
      for (int c = 0; c < kColumns && groups.shift != kCentred; ++c) {
        const Floats middles = groups.middles(header(c), c % kVectorsPerPanel);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const Floats sum = bits_as<Floats>(word(stretch, r, offsetof(Stretch, sum)));
          store(total(r, c), fma(sum, middles, load(total(r, c))));
        }
      }
    }
  }
}

template <class Codes, int kRows = kMaxRows>
void multiply_integer_rows(const IntegerTile<Codes>& tile, int64_t rows, const uint8_t* data, int64_t panels) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_integer_rows<Codes, kRows - 1>(tile, rows, data, panels);
  }
  constexpr int kPanels = panels_for(kRows == 1 ? 2 : kMaxRows);
  for (int64_t p = 0; p < panels;) {
    const bool is_full = p + kPanels <= panels;
    (is_full ? multiply_integer_tile<Codes, kRows, kPanels> : multiply_integer_tile<Codes, kRows, 1>)(
        tile, data + p * tile.panel_bytes, tile.totals + p * kPanel);
    p += is_full ? kPanels : 1;
  }
}

template <class Codes>
void multiply_integers(const IntegerProduct& p) {
  const IntegerGroups<Codes> groups(p.matrix);
  const RoundedInputs<Codes> in(p.matrix, p.rows);
  const int64_t panel_bytes = groups.count * groups.bytes, tiles = ceil_div(p.rows, in.height);
  const uint8_t* const data = static_cast<const uint8_t*>(p.matrix.data) + p.first_panel * panel_bytes;
  alignas(64) float totals[kMaxRows][kTotalsPitch];
  IntegerTile<Codes> tile{groups, panel_bytes, p.rounded, in.pitch, in.height * in.pitch, totals[0], 0,
                          groups.bytes / (groups.runs * tiles)};
  for (int64_t t = 0, first = 0; t < tiles; ++t, first += in.height, tile.inputs += in.stretches * tile.stretch_pitch) {
    const int64_t rows = std::min(in.height, p.rows - first);
    tile.ahead = prefetch_for(panel_bytes, p.panels, t, tiles).ahead;
    for (int64_t r = first; r < first + rows; ++r) prefetch_outputs(p.matrix, p.first_panel, p.panels, p.out[r]);
    multiply_integer_rows(tile, rows, data, p.panels);
    for (int64_t r = 0; r < rows; ++r) {
      const float unit = read_as<float>(p.rounded + in.units_at + (first + r) * sizeof(float));
      for (int64_t i = 0; i < p.panels * kPanel; i += kLanes) store(totals[r] + i, load(totals[r] + i) * unit);
      write_outputs(p.matrix, p.bias, p.first_panel, p.panels, totals[r], kPanel, p.out[first + r]);
    }
  }
}

constexpr IntegerKernels kIntegerKernels{
    [](const Matrix& m, const float* x, int64_t row, int64_t rows, float* spare, uint8_t* rounded) {
      with_integer_codes(m, [&](auto format) { round_row<decltype(format)>(m, x, row, rows, spare, rounded); });
    },
    [](const IntegerProduct& p) {
      with_integer_codes(p.matrix, [&](auto format) { multiply_integers<decltype(format)>(p); });
    },
};

}  // namespace
}  // namespace firstlight
