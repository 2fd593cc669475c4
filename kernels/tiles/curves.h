// Exponentials and activations. The `fast` forms are for values about to be quantized.
#pragma once

namespace seqserve {
namespace {

// c0 + c1 x + c2 x^2 + ...
template <class... Higher>
SEQSERVE_INLINE Floats polynomial(Floats x, float c0, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(c0);
  } else {
    return fma(polynomial(x, higher...), x, splat(c0));
  }
}

// Minimax fits with a relative error of 9e-5 and 9e-8. Both give exactly 1 at 0.
template <bool fast>
SEQSERVE_INLINE Floats exp2(Floats x) {
  return exp2_by(x, [](Floats f) {
    if constexpr (fast) return polynomial(f, 1, 0.695117104f, 0.227643582f, 0.0770683378f);
    return polynomial(f, 1, 0.693151312f, 0.240164444f, 0.0557999371f, 0.00901699679f,
                      0.0018671459f);
  });
}

// x / (1 + e^-t)
template <bool fast>
SEQSERVE_INLINE Floats gated(Floats x, Floats t) {
  return x / (1 + exp2<fast>(min(splat(126), t * -kLog2E)));
}

// The normal tail by Abramowitz and Stegun 7.1.26, within 1e-7.
SEQSERVE_INLINE Floats gelu(Floats x) {
  const Floats size = abs(x);
  const Floats t = 1 / fma(size, splat(0.3275911f * 0.707106781f), splat(1));
  const Floats series =
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Floats tail = series * t * exp2<false>(fma(x * x, splat(-0.5f * kLog2E), splat(-1)));
  return fma(-size, tail, max(splat(0), x));
}

SEQSERVE_INLINE Floats gelu_tanh(Floats x) {
  return gated<false>(x, x * polynomial(x * x, 1.595769122f, 1.595769122f * 0.044715f));
}

// Within 2.1e-3 of GELU, a fraction of one INT8 step: ReLU, less a bump that ends at 3.3.
SEQSERVE_INLINE Floats fast_gelu(Floats x) {
  const Floats size = min(splat(3.3f), abs(x));
  const Floats slope = polynomial(size, -0.52987216f, 0.53106456f, -0.17933191f, 0.02032122f);
  return fma(size, slope, max(splat(0), x));
}

}  // namespace
}  // namespace seqserve
