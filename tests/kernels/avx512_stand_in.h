// Software forms of the AVX-512 and VNNI intrinsics that the rungs use, after the pseudocode in Intel's
// manual. With them an AVX2 machine runs those rungs' layouts, tiles and rounding.
#include <immintrin.h>

namespace {

template <class Wide, class Narrow>
union Halves {
  Wide whole;
  Narrow half[2];
};
using FloatHalves = Halves<__m512, __m256>;

inline __m512 stand_in_fmadd(__m512 a, __m512 b, __m512 c) {
  FloatHalves x{a}, y{b}, z{c};
  for (int i = 0; i < 2; ++i) z.half[i] = _mm256_fmadd_ps(x.half[i], y.half[i], z.half[i]);
  return z.whole;
}

inline __m512i stand_in_cvtepu16(__m256i shorts) {
  const Halves<__m256i, __m128i> from{shorts};
  Halves<__m512i, __m256i> to;
  for (int i = 0; i < 2; ++i) to.half[i] = _mm256_cvtepu16_epi32(from.half[i]);
  return to.whole;
}

inline __m512 stand_in_cvtph(__m256i halves) {
  const Halves<__m256i, __m128i> from{halves};
  FloatHalves to;
  for (int i = 0; i < 2; ++i) to.half[i] = _mm256_cvtph_ps(from.half[i]);
  return to.whole;
}

inline __m256i stand_in_cvtps(__m512 floats) {
  const FloatHalves from{floats};
  return _mm256_set_m128i(_mm256_cvtps_ph(from.half[1], _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(from.half[0], _MM_FROUND_TO_NEAREST_INT));
}

// In each lane, the product of the upper bfloat16s is added first, then that of the lower ones.
inline __m512 stand_in_dpbf16(__m512 sum, __m512bh a, __m512bh b) {
  const Halves<__m512bh, __m256i> x{a}, y{b};
  const auto upper = [](__m256i v) { return (__m256)_mm256_and_si256(v, _mm256_set1_epi32(0xffff0000)); };
  const auto lower = [](__m256i v) { return (__m256)_mm256_slli_epi32(v, 16); };
  FloatHalves z{sum};
  for (int i = 0; i < 2; ++i) {
    z.half[i] = _mm256_fmadd_ps(upper(x.half[i]), upper(y.half[i]), z.half[i]);
    z.half[i] = _mm256_fmadd_ps(lower(x.half[i]), lower(y.half[i]), z.half[i]);
  }
  return z.whole;
}

template <class Each>
inline __m512i by_halves(const Each& each, __m512i a, __m512i b, __m512i c = __m512i{}) {
  Halves<__m512i, __m256i> x{a}, y{b}, z{c};
  for (int i = 0; i < 2; ++i) z.half[i] = each(x.half[i], y.half[i], z.half[i]);
  return z.whole;
}

inline __m256i stand_in_madd(__m256i a, __m256i b, __m256i) { return _mm256_madd_epi16(a, b); }
inline __m256i stand_in_maddubs(__m256i a, __m256i b, __m256i) { return _mm256_maddubs_epi16(a, b); }
inline __m256i stand_in_dpwssd(__m256i sum, __m256i a, __m256i b) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
}

// Unsigned bytes times signed ones, with no saturation.
inline __m256i stand_in_dpbusd(__m256i sum, __m256i a, __m256i b) {
  sum = stand_in_dpwssd(sum, _mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
  a = _mm256_slli_epi16(a, 8), b = _mm256_slli_epi16(b, 8);
  return stand_in_dpwssd(sum, _mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
}

}  // namespace

#undef _mm512_maskz_cvtps_ph
#define _mm512_fmadd_ps stand_in_fmadd
#define _mm512_maskz_cvtepu16_epi32(all, x) stand_in_cvtepu16(x)
#define _mm512_maskz_cvtepu8_epi32(all, x) stand_in_cvtepu16(_mm256_cvtepu8_epi16(x))
#define _mm512_maskz_cvtph_ps(all, x) stand_in_cvtph(x)
#define _mm512_maskz_cvtps_ph(all, x, to_nearest) stand_in_cvtps(x)
#define _mm512_dpbf16_ps stand_in_dpbf16
#define _mm512_madd_epi16(...) by_halves(stand_in_madd, __VA_ARGS__)
#define _mm512_maddubs_epi16(...) by_halves(stand_in_maddubs, __VA_ARGS__)
#define _mm512_dpwssd_epi32(...) by_halves(stand_in_dpwssd, __VA_ARGS__)
#define _mm512_dpbusd_epi32(...) by_halves(stand_in_dpbusd, __VA_ARGS__)
#define _mm256_dpwssd_avx_epi32 stand_in_dpwssd
#define _mm256_dpbusd_avx_epi32 stand_in_dpbusd
