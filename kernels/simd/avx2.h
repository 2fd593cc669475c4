// The vector layer for AVX2 with FMA, and with AVX-VNNI where SEQSERVE_VNNI is set.
#pragma once

#ifndef SEQSERVE_EMULATED
#include <immintrin.h>
#endif

#define SEQSERVE_LANES 8
#include "simd/narrow.h"

namespace seqserve {
namespace {

// Tile shapes, chosen to fill 16 registers.
#ifdef SEQSERVE_VNNI
constexpr size_t kTileRows = 6;
#else
constexpr size_t kTileRows = 4;
#endif
constexpr size_t kTileVectors = 2;
constexpr size_t kQueryVectors = 3, kAccumulators = 12;
constexpr float kLowestLevel = 0;

SEQSERVE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
SEQSERVE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
SEQSERVE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
SEQSERVE_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
SEQSERVE_INLINE Floats floor(Floats x) { return _mm256_floor_ps(x); }

// Group g of four lanes is at rows[4 * g] + offset.
SEQSERVE_INLINE Floats load_groups(const float* const* rows, size_t offset) {
  const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(rows[0] + offset));
  return _mm256_insertf128_ps(low, _mm_loadu_ps(rows[4] + offset), 1);
}

SEQSERVE_INLINE void store_groups(float* const* rows, size_t offset, Floats x) {
  _mm_storeu_ps(rows[0] + offset, _mm256_castps256_ps128(x));
  _mm_storeu_ps(rows[4] + offset, _mm256_extractf128_ps(x, 1));
}

// Rounds to the nearest level, saturating.
SEQSERVE_INLINE void store_levels(uint8_t* to, const Floats (&x)[4]) {
  const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
  const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
  const Ints order = {0, 4, 1, 5, 2, 6, 3, 7};
  const __m256i levels =
      _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), __m256i(order));
  std::memcpy(to, &levels, sizeof levels);
}

// Rounds two vectors, neither above INT16_MAX, into one of 16-bit lanes.
SEQSERVE_INLINE Shorts round_pair(Floats a, Floats b) {
  return Shorts(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)));
}

#ifdef SEQSERVE_VNNI
#define SEQSERVE_DOT
SEQSERVE_INLINE Words dot(Words sum, Words levels, Words weights) {
  return Words(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(levels), __m256i(weights)));
}
#else
SEQSERVE_INLINE Halves pair_products(Words levels, Words weights) {
  return Halves(_mm256_maddubs_epi16(__m256i(levels), __m256i(weights)));
}

SEQSERVE_INLINE Words widen(Halves pairs) {
  return Words(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}
#endif

}  // namespace
}  // namespace seqserve
