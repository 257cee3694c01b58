// The layout of weights that meet their inputs as integers: writing rows into it and reading them back.
//
// Panels are as in matrix.h. A panel is a list of groups, and a group a list of runs:
//
//   [16 scales] [16 zero points or offsets, if any] [run]...
//
// A run is made of steps of 64 bytes, a word for each output. Call 4 adjacent inputs a quad.
//
//   int8        a step for each quad, as inputs 0, 2, 1, 3; 32 inputs in all
//   the others  a step for each two quads, which share its bytes: the first in the low 4 bits
//   int5, int6  then a step with the remaining bits of all the run's quads, the first lowest
#pragma once

#include "ops/matrix.h"

namespace firstlight {
namespace {

template <int kCodeBits>
struct IntegerCodesOf {
  static constexpr int kBits = kCodeBits;
  static constexpr int kMiddle = 1 << (kBits - 1);
  // As many as a sum in 16 bits can take, where each is of half a run's codes, less the middle, times 127.
  static constexpr int kRun = kBits == 6 ? 16 : 32;
  static constexpr int kQuads = kRun / 4;
  static constexpr int kRunBytes = kRun * kPanel * kBits / 8;
  static constexpr int kHighBits = kBits % 4;

  // One quad's codes, a byte each, for as many outputs as Word has words. The codes start at `run`.
  template <class Word>
  static FL_INLINE Word quad(const uint8_t* run, int index) {
    static_assert(kBits < 8);
    const Word low = read_as<Word>(run + index / 2 * kStepBytes) >> index % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kHighBits == 0) {
      return low;
    } else {
      const Word high = read_as<Word>(run + kQuads / 2 * kStepBytes);
      const int at = index * kHighBits;
      return low | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & 0x10101010 * ((1 << kHighBits) - 1));
    }
  }

  // The codes that meet one word of a run's inputs: two of 16 bits for int8, and otherwise a quad.
  static FL_INLINE Ints vector(const uint8_t* run, int word) {
    if constexpr (kBits < 8) return Ints(quad<Words>(run, word));
    const Pairs pairs = read_as<Pairs>(run + word / 2 * kStepBytes);
    return Ints(word % 2 ? pairs >> 8 : pairs & 0xff);
  }

  static FL_INLINE uint32_t swap_middle(uint32_t x) {
    return (x & 0xff0000ff) | (x >> 8 & 0xff00) | (x << 8 & 0xff0000);
  }

  static FL_INLINE void read(const uint8_t* run, uint8_t* codes) {
    for (int i = 0; i < kQuads; ++i) {
      if constexpr (kBits == 8) write_as(codes + 4 * i, swap_middle(read_as<uint32_t>(run + i * kStepBytes)));
      if constexpr (kBits < 8) write_as(codes + 4 * i, quad<uint32_t>(run, i));
    }
  }

  static FL_INLINE void write(const uint8_t* codes, uint8_t* run) {
    uint32_t quads[kQuads], high = 0;
    std::memcpy(quads, codes, kRun);
    for (int i = 0; i < kQuads; ++i) {
      if (kBits == 8) write_as(run + i * kStepBytes, swap_middle(quads[i]));
      if (kBits < 8 && i % 2) {
        write_as(run + i / 2 * kStepBytes, (quads[i - 1] & 0x0f0f0f0f) | (quads[i] << 4 & 0xf0f0f0f0));
      }
      high |= (quads[i] >> 4 & 0x01010101 * ((1 << kHighBits) - 1)) << i * kHighBits;
    }
    if (kHighBits) write_as(run + kQuads / 2 * kStepBytes, high);
  }
};

// Calls body with the IntegerCodesOf a matrix.
template <class Body>
FL_INLINE auto with_integer_codes(const Matrix& m, const Body& body) {
  switch (m.codes) {
    case kInt4: return body(IntegerCodesOf<4>{});
    case kInt5: return body(IntegerCodesOf<5>{});
    case kInt6: return body(IntegerCodesOf<6>{});
    default: return body(IntegerCodesOf<8>{});
  }
}

// The sizes within a panel, and what its groups' headers say.
template <class Codes>
struct IntegerGroups {
  explicit IntegerGroups(const Matrix& m)
      : dtype(m.dtype),
        shift(m.shift),
        count(ceil_div(m.inputs, m.group_size)),
        runs(m.group_size / Codes::kRun),
        shifts_at(kPanel * size_of(dtype)),
        shift_bytes(shift == kOffsets ? size_of(dtype) : shift == kZeroPoints),
        runs_at(shifts_at + kPanel * shift_bytes),
        bytes(runs_at + runs * Codes::kRunBytes) {}

  FL_INLINE Floats scales(const uint8_t* group, int vector) const { return load_as(dtype, group, vector * kLanes); }

  // The weights that the middle code stands for.
  FL_INLINE Floats middles(const uint8_t* group, int vector) const {
    if (shift == kCentred) return Floats{};
    const Floats middle = splat(Codes::kMiddle), scale = scales(group, vector);
    if (shift == kOffsets) return fma(scale, middle, load_as(dtype, group + shifts_at, vector * kLanes));
    return scale * (middle - load_bytes(group + shifts_at + vector * kLanes));
  }

  Dtype dtype;
  Shift shift;
  int64_t count, runs, shifts_at, shift_bytes, runs_at, bytes;
};

inline void pack_integers(Context& context, const PackCodes& op, int64_t rows) {
  with_integer_codes(op.matrix, [&](auto format) {
    using Codes = decltype(format);
    const Matrix& m = op.matrix;
    const IntegerGroups<Codes> groups(m);
    const auto copy = [](uint8_t* to, int64_t lane, const void* from, int64_t index, int64_t bytes) {
      for (int64_t i = 0; i < bytes; ++i) to[lane * bytes + i] = static_cast<const uint8_t*>(from)[index * bytes + i];
    };
    context.pool.for_each(rows, 4 * kPanel, [&](int64_t row, int) {
      const Column column(m, op.first_row + row);
      for (int64_t g = 0, k = 0; g < groups.count; ++g) {
        uint8_t* group = static_cast<uint8_t*>(m.data) + (column.panel * groups.count + g) * groups.bytes;
        copy(group, column.lane, op.scales, row * groups.count + g, size_of(m.dtype));
        copy(group + groups.shifts_at, column.lane, op.zeros, row * groups.count + g, groups.shift_bytes);
        for (int64_t run = 0; run < groups.runs && k < m.inputs; ++run, k += Codes::kRun) {
          const uint8_t* codes = op.codes + row * m.inputs + k;
          uint8_t last[Codes::kRun] = {};
          if (m.inputs - k < Codes::kRun) codes = static_cast<uint8_t*>(std::memcpy(last, codes, m.inputs - k));
          Codes::write(codes, group + groups.runs_at + run * Codes::kRunBytes + column.lane * 4);
        }
      }
    });
  });
}

inline void embed_integers(Context& context, const Embed& op, int64_t rows) {
  with_integer_codes(op.matrix, [&](auto format) {
    using Codes = decltype(format);
    const Matrix& m = op.matrix;
    const IntegerGroups<Codes> groups(m);
    context.pool.for_each(rows, 4, [&](int64_t row, int) {
      const Column column(m, op.token_ids[row]);
      const int vector = column.lane / kLanes, lane = column.lane % kLanes;
      for (int64_t g = 0, k = 0; g < groups.count; ++g) {
        const uint8_t* group = static_cast<uint8_t*>(m.data) + (column.panel * groups.count + g) * groups.bytes;
        const float scale = groups.scales(group, vector)[lane], middle = groups.middles(group, vector)[lane];
        for (int64_t run = 0; run < groups.runs; ++run) {
          uint8_t codes[Codes::kRun];
          Codes::read(group + groups.runs_at + run * Codes::kRunBytes + column.lane * 4, codes);
          for (int i = 0; i < Codes::kRun && k < m.inputs; ++i, ++k) {
            op.out[row * m.inputs + (m.order ? m.order[k] : k)] = (codes[i] - Codes::kMiddle) * scale + middle;
          }
        }
      }
    });
  });
}

}  // namespace
}  // namespace firstlight
