// Correlations in float64, with one lag in each lane, so that every sum runs in the steps' order.
#pragma once

namespace seqserve {
namespace {

typedef double Doubles __attribute__((vector_size(sizeof(Floats))));

void correlate(const double* a, const double* b, size_t steps, size_t lags, double* out) {
  constexpr size_t kWidth = kLanes / 2, kVectors = 4;
  static_assert(kLagBlock % (kVectors * kWidth) == 0);
  for (size_t lag = 0; lag < lags; lag += kVectors * kWidth) {
    Doubles sums[kVectors] = {};
    for (size_t t = 0; t + lag < steps; ++t) {
      SEQSERVE_UNROLL
      for (size_t v = 0; v < kVectors; ++v)
        sums[v] += a[t] * load<Doubles>(b + t + lag + v * kWidth);
    }
    std::memcpy(out + lag, sums, sizeof sums);
  }
}

}  // namespace
}  // namespace seqserve
