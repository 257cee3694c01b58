// The one thing that this rung adds to AVX-512: integer products that multiply and add in one instruction.
#include "rungs/avx512.h"
#include "rungs/dots.h"

namespace firstlight {
namespace {

struct Dots : WholeSums {
  static FL_INLINE Ints add_shorts(Ints sum, Ints codes, Ints inputs) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
  }
  static FL_INLINE Ints add_bytes(Ints sum, Ints codes, Ints inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
  }
};

}  // namespace
}  // namespace firstlight

#include "ops/integer.h"

namespace firstlight {
extern const IntegerKernels integers_avx512vnni = kIntegerKernels;
}  // namespace firstlight
