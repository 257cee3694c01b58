// What the two rungs of 64-bit ARM share. It needs no more than ARMv8.0.
#pragma once

#include <arm_neon.h>

constexpr int kLanes = 4;
constexpr int kRegisters = 32;

#include "ops/types.h"

namespace firstlight {
namespace {

FL_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FL_INLINE Words widen(Shorts x) { return Words(vmovl_u16(uint16x4_t(x))); }
FL_INLINE Words widen(Bytes x) {
  return widen(Shorts(vget_low_u16(vmovl_u8(uint8x8_t(vdup_n_u32(bits_as<uint32_t>(x)))))));
}
FL_INLINE Floats from_halves(Shorts x) { return vcvt_f32_f16(float16x4_t(x)); }
FL_INLINE Shorts to_halves(Floats x) { return Shorts(vcvt_f16_f32(x)); }

}  // namespace
}  // namespace firstlight
