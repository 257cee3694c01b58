#include "rungs/neon.h"

#include "rungs/dots.h"

namespace firstlight {
namespace {

// A widening multiply takes half a vector, so the even elements go to the low half and the odd ones to the high.
// The rows of a tile share that shuffle of the codes, and its columns that of the inputs.
struct Dots : HalvedSums {
  static FL_INLINE Ints add_shorts(Ints sum, Ints codes, Ints inputs) {
    const int16x8_t apart = int16x8_t(vqtbl1q_s8(int8x16_t(codes), kShortsApart)), pair = int16x8_t(inputs);
    return vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(apart), pair, 0), apart, pair, 1);
  }
  static FL_INLINE Ints add_bytes(Ints sum, Ints codes, Ints inputs) {  // no code reaches 128
    const int8x16_t a = vqtbl1q_s8(int8x16_t(codes), kBytesApart), b = vqtbl1q_s8(int8x16_t(inputs), kBytesApart);
    return Ints(vmlal_high_s8(vmlal_s8(int16x8_t(sum), vget_low_s8(a), vget_low_s8(b)), a, b));
  }
  static int32_t multiplier(float n) { return WholeSums::multiplier(n); }
  static FL_INLINE Floats finish(Ints sum, Ints multiplier) {
    return WholeSums::finish(vpaddlq_s16(int16x8_t(sum)), multiplier);
  }

 private:
  static constexpr uint8x16_t kShortsApart{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  static constexpr uint8x16_t kBytesApart{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
};

}  // namespace
}  // namespace firstlight

#include "ops/run.h"

namespace firstlight {
void run_neon(Context& context, const Call& call, int64_t rows) { run(context, call, rows); }
}  // namespace firstlight
