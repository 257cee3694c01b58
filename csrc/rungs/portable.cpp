// For any CPU that has no rung of its own. The compiler maps 128-bit vectors onto what there is, such as SSE2.
#ifdef __SSE2__
#include <emmintrin.h>
#endif

constexpr int kLanes = 4;
constexpr int kRegisters = 16;

#include "rungs/dots.h"

namespace firstlight {
namespace {

FL_INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

FL_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
FL_INLINE Words widen(Bytes x) { return widen(__builtin_convertvector(x, Shorts)); }

// float16 has 5 bits of exponent with a bias of 15; float32 has 8 with a bias of 127.
constexpr uint32_t kBiasGap = (127 - 15) << 23;

FL_INLINE Floats from_halves(Shorts halves) {
  const Words x = widen(halves);
  const Ints magnitude = bits_as<Ints>(x & 0x7fff);
  const Words normal = ((x & 0x7fff) << 13) + kBiasGap;
  const Words subnormal = bits_as<Words>(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kBiasGap;
  return bits_as<Floats>(wide | (x & 0x8000) << 16);
}

FL_INLINE Shorts to_halves(Floats x) {
  const Words bits = bits_as<Words>(x) & 0x7fffffff;
  const Floats magnitude = bits_as<Floats>(bits);
  const Words normal = (bits - kBiasGap + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const Words subnormal = bits_as<Words>(magnitude + 0.5f) - bits_as<uint32_t>(0.5f);
  const Words beyond = magnitude == magnitude ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words narrow = magnitude < 0x1p-14f ? subnormal : magnitude < 65520.0f ? normal : beyond;
  return __builtin_convertvector(narrow | (bits_as<Words>(x) >> 16 & 0x8000), Shorts);
}

struct Dots : HalvedSums {
  static FL_INLINE Ints add_shorts(Ints sum, Ints codes, Ints inputs) {
#ifdef __SSE2__  // which has no multiply of words
    return settled(sum + Ints(_mm_madd_epi16(__m128i(codes), __m128i(inputs))));
#else
    const auto low = [](Ints x) { return Ints(Words(x) << 16) >> 16; };
    return settled(sum + low(codes) * low(inputs) + (codes >> 16) * (inputs >> 16));
#endif
  }
  static FL_INLINE Ints add_bytes(Ints sum, Ints codes, Ints inputs) {
    typedef int16_t Signed __attribute__((vector_size(sizeof(Pairs))));
    const Pairs even = Pairs(Signed(Pairs(inputs) << 8) >> 8), odd = Pairs(Signed(inputs) >> 8);
    return settled(Ints(Pairs(sum) + (Pairs(codes) & 0xff) * even + (Pairs(codes) >> 8) * odd));
  }
  static FL_INLINE Floats finish(Ints sum, Ints multiplier) {
    return __builtin_convertvector(add_shorts(Ints{}, sum, multiplier), Floats);
  }
  // Keeps the compiler from reordering the additions into a tree that fits no registers.
  static FL_INLINE Ints settled(Ints sum) {
#ifdef __SSE2__
    asm volatile("" : "+x"(sum));
#endif
    return sum;
  }
};

}  // namespace
}  // namespace firstlight

#include "ops/run.h"

namespace firstlight {
void run_portable(Context& context, const Call& call, int64_t rows) { run(context, call, rows); }
}  // namespace firstlight
