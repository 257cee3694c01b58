// The one thing that this rung adds to NEON: integer products that take four bytes into each word at once.
#include "rungs/neon.h"

#include "rungs/dots.h"

namespace firstlight {
namespace {

// In assembly, to take the inputs from one word of a register. GCC 12 would first copy it to all four.
struct Dots : WholeSums {
  static constexpr bool kSplitsShorts = true;

  static FL_INLINE Ints add_signed_bytes(Ints sum, Ints codes, Ints inputs) {
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(codes), "w"(inputs[0]));
    return sum;
  }
  static FL_INLINE Ints add_unsigned_bytes(Ints sum, Ints codes, Ints inputs) {
    asm("udot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(codes), "w"(inputs[0]));
    return sum;
  }
  static FL_INLINE Ints add_bytes(Ints sum, Ints codes, Ints inputs) {  // no code reaches 128
    return add_signed_bytes(sum, codes, inputs);
  }
};

}  // namespace
}  // namespace firstlight

#include "ops/integer.h"

namespace firstlight {
extern const IntegerKernels integers_neondot = kIntegerKernels;
}  // namespace firstlight
