// The vector layer for AVX-512 (F, BW, DQ, VL), with VNNI where SEQSERVE_VNNI is set.
#pragma once

#ifndef SEQSERVE_EMULATED
#pragma GCC diagnostic push  // GCC 12 warns of the undefined vectors in its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define SEQSERVE_LANES 16
#include "simd/types.h"

namespace seqserve {
namespace {

// Tile shapes, chosen to fill 32 registers.
constexpr size_t kTileRows = 8, kTileVectors = 2;
constexpr size_t kQueryVectors = 4, kAccumulators = 18;
constexpr float kLowestLevel = 0;

SEQSERVE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
SEQSERVE_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
SEQSERVE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
SEQSERVE_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

SEQSERVE_INLINE Floats load_some(const float* from, size_t count, float fill) {
  return _mm512_mask_loadu_ps(splat(fill), __mmask16((1u << count) - 1), from);
}

SEQSERVE_INLINE void store_some(float* to, Floats x, size_t count) {
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), x);
}

// 2^x, given 2^f on [0, 1]. Minus infinity gives zero.
template <class Curve>
SEQSERVE_INLINE Floats exp2_by(Floats x, Curve curve) {
  constexpr int kRoundDown = 9;
  return _mm512_scalef_ps(curve(_mm512_reduce_ps(x, kRoundDown)), x);
}

// Group g of four lanes is at rows[4 * g] + offset.
SEQSERVE_INLINE Floats load_groups(const float* const* rows, size_t offset) {
  __m512 x = _mm512_castps128_ps512(_mm_loadu_ps(rows[0] + offset));
  x = _mm512_insertf32x4(x, _mm_loadu_ps(rows[4] + offset), 1);
  x = _mm512_insertf32x4(x, _mm_loadu_ps(rows[8] + offset), 2);
  return _mm512_insertf32x4(x, _mm_loadu_ps(rows[12] + offset), 3);
}

SEQSERVE_INLINE void store_groups(float* const* rows, size_t offset, Floats x) {
  _mm_storeu_ps(rows[0] + offset, _mm512_castps512_ps128(x));
  _mm_storeu_ps(rows[4] + offset, _mm512_extractf32x4_ps(x, 1));
  _mm_storeu_ps(rows[8] + offset, _mm512_extractf32x4_ps(x, 2));
  _mm_storeu_ps(rows[12] + offset, _mm512_extractf32x4_ps(x, 3));
}

// Rounds to the nearest level, saturating.
SEQSERVE_INLINE void store_levels(uint8_t* to, const Floats (&x)[4]) {
  const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1]));
  const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3]));
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  _mm512_storeu_si512(to, _mm512_permutexvar_epi32(__m512i(order), _mm512_packus_epi16(low, high)));
}

// Rounds two vectors, neither above INT16_MAX, into one of 16-bit lanes.
SEQSERVE_INLINE Shorts round_pair(Floats a, Floats b) {
  return Shorts(_mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b)));
}

#ifdef SEQSERVE_VNNI
#define SEQSERVE_DOT
SEQSERVE_INLINE Words dot(Words sum, Words levels, Words weights) {
  return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(levels), __m512i(weights)));
}
#else
SEQSERVE_INLINE Halves pair_products(Words levels, Words weights) {
  return Halves(_mm512_maddubs_epi16(__m512i(levels), __m512i(weights)));
}

SEQSERVE_INLINE Words widen(Halves pairs) {
  return Words(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}
#endif

}  // namespace
}  // namespace seqserve
