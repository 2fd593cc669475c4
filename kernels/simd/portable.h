// The vector layer for any little-endian CPU, in the compiler's generic vectors.
#pragma once

#define SEQSERVE_LANES 4
#include "simd/narrow.h"

namespace seqserve {
namespace {

constexpr size_t kTileRows = 4, kTileVectors = 2;
constexpr size_t kQueryVectors = 2, kAccumulators = 8;
constexpr float kLowestLevel = 0;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

SEQSERVE_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
SEQSERVE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
SEQSERVE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

SEQSERVE_INLINE Floats sqrt(Floats x) {
  for (size_t lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

SEQSERVE_INLINE Floats floor(Floats x) {
  const Floats nearest = (x + kRounder) - kRounder;
  return nearest > x ? nearest - 1 : nearest;
}

// Rounds to the nearest level, saturating.
SEQSERVE_INLINE void store_levels(uint8_t* to, const Floats (&x)[4]) {
  Floats levels[4];
  for (size_t i = 0; i < 4; ++i) levels[i] = min(max(x[i], splat(0)), splat(255)) + kRounder;
  transpose_groups(levels);
  Words bytes = {};
  for (size_t i = 0; i < 4; ++i) bytes |= (Words(levels[i]) & 255) << (8 * i);
  std::memcpy(to, &bytes, sizeof bytes);
}

// Rounds two vectors, neither above INT16_MAX, into one of 16-bit lanes.
SEQSERVE_INLINE Shorts round_pair(Floats a, Floats b) {
  const auto whole = [](Floats x) { return Words(max(x, splat(INT16_MIN)) + kRounder); };
  return Shorts((whole(a) & 0xffff) | whole(b) << 16);
}

SEQSERVE_INLINE Halves pair_products(Words levels, Words weights) {
  const Halves even = Halves(Shorts(Halves(weights) << 8) >> 8), odd = Halves(Shorts(weights) >> 8);
  return (Halves(levels) & 255) * even + (Halves(levels) >> 8) * odd;
}

SEQSERVE_INLINE Words widen(Halves pairs) {
  return Words(Ints(Words(pairs) << 16) >> 16) + Words(Ints(pairs) >> 16);
}

}  // namespace
}  // namespace seqserve
