// x86 intrinsics in plain C++, from SIMDe, with those that its release 0.7.4
// lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#include <cmath>

#ifndef _mm512_reduce_ps
using __mmask16 = simde__mmask16;
#define _mm256_dpbusd_avx_epi32 _mm256_dpbusd_epi32
#undef _mm512_madd_epi16 // its alias has the arguments of the masked form
#define _mm512_madd_epi16 simde_mm512_madd_epi16

inline __m512 _mm512_reduce_ps(__m512 x,
                               int /* round down to a whole number */) {
  for (int i = 0; i < 16; ++i)
    x[i] = std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]);
  return x;
}

inline __m512 _mm512_mask_loadu_ps(__m512 x, __mmask16 mask,
                                   const float *from) {
  for (int i = 0; i < 16; ++i)
    x[i] = mask >> i & 1 ? from[i] : x[i];
  return x;
}

inline void _mm512_mask_storeu_ps(float *to, __mmask16 mask, __m512 x) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1)
      to[i] = x[i];
  }
}

inline __m512i _mm512_cvtps_epi32(__m512 x) {
  int32_t whole[16];
  for (int i = 0; i < 16; ++i)
    whole[i] = int32_t(std::nearbyint(x[i]));
  return _mm512_loadu_si512(whole);
}
#endif
