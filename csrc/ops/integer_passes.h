// How a tile of integer.h goes over a stretch: which codes meet each word of a run's inputs, and in which product.
//
// Most take one pass. A rung that multiplies only bytes quickly, and only bytes of like sign, sets kSplitsShorts and
// has add_signed_bytes and add_unsigned_bytes in place of add_shorts. It takes two passes over 8-bit codes, since
//
//   (code - 128) * input = 256 * (code - 128) * high + code * low - 128 * low
//
// for an input's signed high byte and unsigned low byte. The sums are the same exact integers.
#pragma once

#include "ops/integer_layout.h"

namespace firstlight {
namespace {

template <class Codes, class Dots>
struct WholeInputs {
  static constexpr int kRunBytes = Codes::kRun * (Codes::kBits == 8 ? 2 : 1);
  static constexpr bool kIsFirst = true;

  static FL_INLINE Ints codes(const uint8_t* run, int word) { return Codes::vector(run, word); }
  static FL_INLINE Ints add(Ints sum, Ints codes, Ints inputs) {
    if constexpr (Codes::kBits == 8) {
      return Dots::add_shorts(sum, codes, inputs);
    } else {
      return Dots::add_bytes(sum, codes, inputs);
    }
  }
};

template <class Codes, class Dots>
struct HighBytes {
  static constexpr int kRunBytes = Codes::kRun;
  static constexpr bool kIsFirst = true;

  static FL_INLINE Ints codes(const uint8_t* run, int word) {
    return Ints(read_as<Words>(run + word * kStepBytes) ^ 0x80808080);
  }
  static FL_INLINE Ints add(Ints sum, Ints codes, Ints inputs) { return Dots::add_signed_bytes(sum, codes, inputs); }
};

template <class Codes, class Dots>
struct LowBytes {
  static constexpr int kRunBytes = Codes::kRun;
  static constexpr bool kIsFirst = false;

  static FL_INLINE Ints codes(const uint8_t* run, int word) { return read_as<Ints>(run + word * kStepBytes); }
  static FL_INLINE Ints add(Ints sum, Ints codes, Ints inputs) { return Dots::add_unsigned_bytes(sum, codes, inputs); }
};

// Writes the bytes of a run's inputs apart, each quad in the order of its codes. Returns the sum of the low bytes.
template <class Codes>
FL_INLINE uint32_t split_shorts(const int16_t* inputs, uint8_t* high, uint8_t* low) {
  uint8_t highs[Codes::kRun], lows[Codes::kRun];
  uint32_t sum = 0;
#pragma GCC unroll 1  // unrolled, these are not vectorised
  for (int i = 0; i < Codes::kRun; ++i) highs[i] = inputs[i] >> 8, sum += lows[i] = inputs[i];
#pragma GCC unroll 1
  for (int i = 0; i < Codes::kRun; i += 4) {
    write_as(high + i, Codes::swap_middle(read_as<uint32_t>(highs + i)));
    write_as(low + i, Codes::swap_middle(read_as<uint32_t>(lows + i)));
  }
  return sum;
}

}  // namespace
}  // namespace firstlight
