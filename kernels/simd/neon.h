// The vector layer for 64-bit Arm with the dot-product extension.
#pragma once

#include <arm_neon.h>

#define SEQSERVE_LANES 4
#include "simd/narrow.h"

namespace seqserve {
namespace {

// Tile shapes, chosen to fill 32 registers.
constexpr size_t kTileRows = 5, kTileVectors = 4;
constexpr size_t kQueryVectors = 4, kAccumulators = 18;
constexpr float kLowestLevel = -128;  // the dot product wants both sides signed

SEQSERVE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
SEQSERVE_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
SEQSERVE_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
SEQSERVE_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
SEQSERVE_INLINE Floats floor(Floats x) { return vrndmq_f32(x); }

// Rounds to the nearest level, saturating.
SEQSERVE_INLINE void store_levels(uint8_t* to, const Floats (&x)[4]) {
  const int16x8_t low = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[0])), vcvtnq_s32_f32(x[1]));
  const int16x8_t high = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x[2])), vcvtnq_s32_f32(x[3]));
  vst1q_u8(to, vreinterpretq_u8_s8(vqmovn_high_s16(vqmovn_s16(low), high)));
}

// Rounds two vectors, neither above INT16_MAX, into one of 16-bit lanes.
SEQSERVE_INLINE Shorts round_pair(Floats a, Floats b) {
  return Shorts(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a)), vcvtnq_s32_f32(b)));
}

#define SEQSERVE_DOT
SEQSERVE_INLINE Words dot(Words sum, Words levels, Words weights) {
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(levels)));
}

}  // namespace
}  // namespace seqserve
