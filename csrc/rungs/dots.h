// What does not depend on the instruction set, of the two kinds of Dots that ops/integer.h takes.
#pragma once

#include "ops/types.h"

namespace firstlight {
namespace {

// A word holds the sums of its first two and its last two products, 16 bits each, which may wrap on their way.
struct HalvedSums {
  static constexpr bool kSplitsShorts = false;
  static int32_t start(uint32_t first, uint32_t second) { return (first & 0xffff) | second << 16; }
  static int32_t multiplier(float n) { return static_cast<int32_t>(n) * 0x10001; }
};

struct WholeSums {
  static constexpr bool kSplitsShorts = false;
  static int32_t start(uint32_t first, uint32_t second) { return first + second; }
  static int32_t multiplier(float n) { return bits_as<int32_t>(n); }
  static FL_INLINE Floats finish(Ints sum, Ints multiplier) {
    return __builtin_convertvector(sum, Floats) * bits_as<Floats>(multiplier);
  }
};

}  // namespace
}  // namespace firstlight
