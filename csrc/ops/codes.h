// The layout of quantized weights that meet float inputs: writing rows into it, and decoding it.
//
// Panels are as in matrix.h. A panel is a list of groups, each padded to a multiple of 8 inputs:
//
//   [16 scales] [16 zero points, if any] [step]...
//
// A step is 64 bytes:
//
//   fp8    [2 pairs][16 outputs][2 inputs]
//   int8   [16 outputs][4 inputs]
//   int4   [16 outputs][8 inputs]
//
// A decoder yields each code times a power of two, whichever is cheapest, and has the inputs
// scaled to match. Decoders load at odd addresses in place of shifting, so they read a byte before
// a step and two after it.
#pragma once

#include "ops/matrix.h"

namespace firstlight {
namespace {

// The sizes within a panel.
struct Groups {
  explicit Groups(const Matrix& m)
      : count(ceil_div(m.inputs, m.group_size)),
        depth(round_up(m.group_size, 8)),
        zeros_at(kPanel * size_of(m.dtype)),
        steps_at(zeros_at + (m.shift == kZeroPoints ? kPanel : 0)),
        bytes(steps_at + depth * kPanel / (m.codes == kInt4 ? 2 : 1)) {}

  int64_t count;
  int64_t depth;  // inputs, padded
  int64_t zeros_at;
  int64_t steps_at;
  int64_t bytes;
};

using Line = Floats[kVectorsPerPanel];  // one input's weights for the 16 outputs

// Integer codes, masked where they lie in their word. Taken as the bits of a float, such a code is
// a subnormal number, which saves the conversion: on Zen 1 that nearly doubles the rate.
template <int kBits, bool kSubnormal>
struct IntegerCodes {
  static constexpr int kDepth = 32 / kBits;  // inputs in a step
  static constexpr int kBytes = kStepBytes;
  static constexpr bool kHasZero = true;
  // Sums come out times this. Products with subnormal codes are kept in mid range.
  static constexpr float kSumFactor = kSubnormal ? 0x1p-64f : 1;

  static constexpr float input_factor(int input) { return (kSubnormal ? 0x1p85f : 1) / (1 << input * kBits % 16); }

  static FL_INLINE void decode(const uint8_t* step, int input, Line& line) {
    const uint32_t mask = ((1 << kBits) - 1) << input * kBits % 16;
#pragma GCC unroll 4
    for (int v = 0; v < kVectorsPerPanel; ++v) {
      const Ints codes = bits_as<Ints>(read_as<Words>(step + v * sizeof(Words) + input * kBits / 16 * 2) & mask);
      line[v] = kSubnormal ? bits_as<Floats>(codes) : __builtin_convertvector(codes, Floats);
    }
  }
};

// e4m3, with its fields moved to those of a float16, which then holds 2^-8 of its value.
struct Fp8AsHalves {
  static constexpr int kDepth = 4;
  static constexpr int kBytes = kStepBytes;
  static constexpr bool kHasZero = false;
  static constexpr float kSumFactor = 1;

  static constexpr float input_factor(int) { return 0x1p8f; }
  static constexpr int64_t position(int64_t lane) { return lane; }

  // In each 16 bits from here, the upper byte is a code of this input.
  static FL_INLINE const uint8_t* upper_bytes(const uint8_t* step, int input) {
    return step + input / 2 * 2 * kPanel + input % 2 - 1;
  }

  static FL_INLINE void decode(const uint8_t* step, int input, Line& line) {
    typedef int16_t Signed __attribute__((vector_size(sizeof(Shorts))));
#pragma GCC unroll 4
    for (int v = 0; v < kVectorsPerPanel; ++v) {
      const Signed codes = read_as<Signed>(upper_bytes(step, input) + v * sizeof(Signed));
      line[v] = from_halves(bits_as<Shorts>(codes >> 1) & 0xbf80);
    }
  }
};

#ifdef FL_HAS_SUBNORMAL_CODES
// The same through bfloat16, which holds 2^-120 of the value and widens without a conversion.
struct Fp8AsBfloats : Fp8AsHalves {
  static_assert(kVectorsPerPanel == 2);
  static constexpr float kSumFactor = 0x1p-64f;

  static constexpr float input_factor(int) { return 0x1p56f; }
  static constexpr int64_t position(int64_t lane) { return lane % kLanes * 2 + lane / kLanes; }

  static FL_INLINE void decode(const uint8_t* step, int input, Line& line) {
    typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
    const Words shifted = bits_as<Words>(read_as<Signed>(upper_bytes(step, input)) >> 4);
    line[0] = bits_as<Floats>(raise_low_halves(shifted & 0x87f0));
    line[1] = bits_as<Floats>(shifted & 0x87f00000);
  }
};
#endif

// Calls body with the decoder of a quantized matrix.
template <class Body>
FL_INLINE void with_decoder([[maybe_unused]] const Context& context, const Matrix& m, const Body& body) {
#ifdef FL_HAS_SUBNORMAL_CODES
  if (context.fast_subnormals) {
    const KeepSubnormals guard;
    if (m.codes == kFp8) return body(Fp8AsBfloats{});
    return m.codes == kInt8 ? body(IntegerCodes<8, true>{}) : body(IntegerCodes<4, true>{});
  }
#endif
  if (m.codes == kFp8) return body(Fp8AsHalves{});
  return m.codes == kInt8 ? body(IntegerCodes<8, false>{}) : body(IntegerCodes<4, false>{});
}

// Writes 8 codes of one output.
template <class Decoder>
FL_INLINE void pack_eight(uint8_t* step, int64_t lane, uint64_t codes) {
  if constexpr (!Decoder::kHasZero) {
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair) {
      write_as(step + (pair * kPanel + Decoder::position(lane)) * 2, static_cast<uint16_t>(codes >> 16 * pair));
    }
  } else if constexpr (Decoder::kDepth == 4) {
    write_as(step + lane * 4, static_cast<uint32_t>(codes));
    write_as(step + lane * 4 + kStepBytes, static_cast<uint32_t>(codes >> 32));
  } else {
    codes = (codes | codes >> 4) & 0x00ff00ff00ff00ff;
    codes = (codes | codes >> 8) & 0x0000ffff0000ffff;
    write_as(step + lane * 4, static_cast<uint32_t>(codes | codes >> 16));
  }
}

template <class Decoder>
void pack_row(const PackCodes& op, int64_t row) {
  const Matrix& m = op.matrix;
  const Groups groups(m);
  const Column column(m, op.first_row + row);
  const int64_t scale_bytes = size_of(m.dtype);
  for (int64_t g = 0; g < groups.count; ++g) {
    uint8_t* group = static_cast<uint8_t*>(m.data) + (column.panel * groups.count + g) * groups.bytes;
    const uint8_t* codes = op.codes + row * m.inputs + g * m.group_size;
    const int64_t count = std::min(m.group_size, m.inputs - g * m.group_size);
    uint64_t nans = 0;  // bit 7 of a byte is set by an fp8 code whose low 7 bits are all set
    for (int64_t k = 0; k < count; k += 8) {
      uint64_t eight = 0;
      if (count - k >= 8) {
        eight = read_as<uint64_t>(codes + k);
      } else {
        for (int64_t i = 0; k + i < count; ++i) eight |= uint64_t{codes[k + i]} << 8 * i;
      }
      nans |= (eight & 0x7f7f7f7f7f7f7f7f) + 0x0101010101010101;
      pack_eight<Decoder>(group + groups.steps_at + k / Decoder::kDepth * kStepBytes, column.lane, eight);
    }
    const int64_t index = row * groups.count + g;
    uint8_t* scale = group + column.lane * scale_bytes;
    std::memcpy(scale, static_cast<const uint8_t*>(op.scales) + index * scale_bytes, scale_bytes);
    // The decoders would read a NaN code as 480, so the scale carries the NaN instead.
    if (m.codes == kFp8 && nans & 0x8080808080808080) std::memset(scale, 0xff, scale_bytes);
    if (m.shift == kZeroPoints) group[groups.zeros_at + column.lane] = op.zeros[index];
  }
}

inline void pack_codes(Context& context, const PackCodes& op, int64_t rows) {
  context.pool.for_each(rows, 4 * kPanel, [&](int64_t row, int) {
    with_decoder(context, op.matrix, [&](auto decoder) { pack_row<decltype(decoder)>(op, row); });
  });
}

}  // namespace
}  // namespace firstlight
