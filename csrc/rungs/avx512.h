// What the AVX-512 rungs share.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16;
constexpr int kRegisters = 32;

#include "ops/types.h"

namespace firstlight {
namespace {

FL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// The unmasked conversions compile to the same instructions, but draw a false warning from GCC 12.
FL_INLINE Words widen(Shorts x) { return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(x))); }
FL_INLINE Words widen(Bytes x) { return bits_as<Words>(_mm512_maskz_cvtepu8_epi32(0xffff, bits_as<__m128i>(x))); }
FL_INLINE Floats from_halves(Shorts x) { return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(x)); }
FL_INLINE Shorts to_halves(Floats x) {
  return bits_as<Shorts>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace firstlight
