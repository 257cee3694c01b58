#include "rungs/avx512.h"

#include "rungs/dots.h"

namespace firstlight {
namespace {

// The empty assembly keeps GCC from reordering the additions into a tree that fits no registers.
struct Dots : HalvedSums {
  static FL_INLINE Ints add_shorts(Ints sum, Ints codes, Ints inputs) {
    return settled(sum + Ints(_mm512_madd_epi16(__m512i(codes), __m512i(inputs))));
  }
  static FL_INLINE Ints add_bytes(Ints sum, Ints codes, Ints inputs) {
    return settled(Ints(Pairs(sum) + Pairs(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)))));
  }
  static FL_INLINE Floats finish(Ints sum, Ints multiplier) {
    return __builtin_convertvector(Ints(_mm512_madd_epi16(__m512i(sum), __m512i(multiplier))), Floats);
  }
  static FL_INLINE Ints settled(Ints sum) {
#ifdef __AVX512F__
    asm volatile("" : "+v"(sum));
#endif
    return sum;
  }
};

}  // namespace
}  // namespace firstlight

#include "ops/run.h"

namespace firstlight {
void run_avx512(Context& context, const Call& call, int64_t rows) { run(context, call, rows); }
}  // namespace firstlight
