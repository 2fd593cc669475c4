// Partial vectors and powers of two, for the sets that have no instruction for them.
#pragma once

#include "simd/types.h"

namespace seqserve {
namespace {

SEQSERVE_INLINE Floats max(Floats a, Floats b);
SEQSERVE_INLINE Floats floor(Floats x);

inline Floats load_some(const float* from, size_t count, float fill) {
  if (count == kLanes) return load(from);
  if (count == 0) return splat(fill);
  Floats x = splat(fill);
  for (size_t lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

inline void store_some(float* to, Floats x, size_t count) {
  if (count == kLanes) return store(to, x);
  for (size_t lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// 2^x for x < 128, given 2^f on [0, 1]. Minus infinity gives zero.
template <class Curve>
SEQSERVE_INLINE Floats exp2_by(Floats x, Curve curve) {
  x = max(splat(-127), x);
  const Floats whole = floor(x);
  const Words exponent = Words(whole + (0x1p23f + 127)) << 23;
  return curve(x - whole) * Floats(exponent);
}

#if SEQSERVE_LANES == 4
SEQSERVE_INLINE Floats load_groups(const float* const* rows, size_t offset) {
  return load(rows[0] + offset);
}

SEQSERVE_INLINE void store_groups(float* const* rows, size_t offset, Floats x) {
  store(rows[0] + offset, x);
}
#endif

}  // namespace
}  // namespace seqserve
