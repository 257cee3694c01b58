// The one thing that this rung adds to AVX2: integer products that multiply and add in one instruction.
#include "rungs/avx2.h"
#include "rungs/dots.h"

namespace firstlight {
namespace {

struct Dots : WholeSums {
  static FL_INLINE Ints add_shorts(Ints sum, Ints codes, Ints inputs) {
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(inputs)));
  }
  static FL_INLINE Ints add_bytes(Ints sum, Ints codes, Ints inputs) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(inputs)));
  }
};

}  // namespace
}  // namespace firstlight

#include "ops/integer.h"

namespace firstlight {
extern const IntegerKernels integers_avxvnni = kIntegerKernels;
}  // namespace firstlight
