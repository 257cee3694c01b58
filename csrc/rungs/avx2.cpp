#include "rungs/avx2.h"

#include "rungs/dots.h"

namespace firstlight {
namespace {

// In assembly, or GCC would reorder the additions into a tree that fits no registers.
struct Dots : HalvedSums {
  static FL_INLINE Ints add_shorts(Ints sum, Ints codes, Ints inputs) {
    Ints products;
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(codes), "x"(inputs));
    return sum;
  }
  static FL_INLINE Ints add_bytes(Ints sum, Ints codes, Ints inputs) {
    Ints products;
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(codes), "x"(inputs));
    return sum;
  }
  static FL_INLINE Floats finish(Ints sum, Ints multiplier) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(__m256i(sum), __m256i(multiplier)));
  }
};

}  // namespace
}  // namespace firstlight

#include "ops/run.h"

namespace firstlight {
void run_avx2(Context& context, const Call& call, int64_t rows) { run(context, call, rows); }
}  // namespace firstlight
