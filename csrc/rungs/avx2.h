// What the two 256-bit rungs share.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

#include "ops/types.h"

#define FL_HAS_FMA_IN_PLACE
#define FL_HAS_SUBNORMAL_CODES

namespace firstlight {
namespace {

FL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FL_INLINE Words widen(Shorts x) { return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x))); }
FL_INLINE Words widen(Bytes x) { return bits_as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(x)))); }
FL_INLINE Floats from_halves(Shorts x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
FL_INLINE Shorts to_halves(Floats x) {
  return bits_as<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// A full tile has one register to spare. Left to choose in an unrolled loop, GCC 12 moves sums about and spills some.
FL_INLINE Floats fma_in_place(Floats a, Floats b, Floats sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// x << 16, as a shuffle: Zen 1 has two pipes for those and one for shifts.
FL_INLINE Words raise_low_halves(Words x) {
  const Words picks = Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010000 + 0x01008080;
  return bits_as<Words>(_mm256_shuffle_epi8(bits_as<__m256i>(x), bits_as<__m256i>(picks)));
}

// Any library in the process may have told the thread to take subnormal numbers for zero.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    if (saved_ & kFlush) _mm_setcsr(saved_ & ~kFlush);
  }
  ~KeepSubnormals() {
    if (saved_ & kFlush) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kFlush = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  const unsigned saved_ = _mm_getcsr();
};

}  // namespace
}  // namespace firstlight
