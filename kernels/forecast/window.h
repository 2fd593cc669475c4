// A window of one series, scaled by its own mean and mean deviation.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "classical/quads.h"

namespace seqserve::forecast {

constexpr double kMissing = std::numeric_limits<double>::quiet_NaN();
constexpr float kLimit = 12;  // of any scaled input
constexpr float kTiny = 1e-9f;

// The sum of term(i) for i below count. Its order is fixed, and the compiler can vectorize it.
template <class Term>
auto sum(size_t count, const Term& term) {
  constexpr size_t kLanes = 8;
  decltype(term(0)) lanes[kLanes] = {}, total = 0;
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1  // unrolled, the outer loop would be vectorized, with many shuffles
    for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
  }
  for (size_t rest = 0; rest < count % kLanes; ++rest) total += term(i + rest);
  for (size_t lane = 0; lane < kLanes / 2; ++lane) total += lanes[lane] + lanes[lane + kLanes / 2];
  return total;
}

template <class Number>
Number limited(Number x, Number limit) {
  return std::min(std::max(x, -limit), limit);
}

// Series padded on the right: values [items][steps][columns], with NaN in the holes.
struct Padded {
  const double* values = nullptr;
  const int32_t* lengths = nullptr;
  size_t items = 0, steps = 0, columns = 0;

  // The newest `count` steps of one column, with NaN before a short series.
  void newest(size_t item, size_t column, size_t count, double* out) const {
    const size_t length = size_t(lengths[item]), real = std::min(length, count);
    const double* from = values + (item * steps + length - real) * columns + column;
    out = std::fill_n(out, count - real, kMissing);
    if (columns == 1) std::copy_n(from, real, out);
    for (size_t t = 0; columns > 1 && t < real; ++t) out[t] = from[t * columns];
  }
};

// The mean of the values that are not NaN, and their mean distance from it.
struct Moments {
  double centre = 0, spread = 0;
  size_t seen = 0;

  Moments(const double* values, size_t steps) {
    while (steps && std::isnan(values[steps - 1])) --steps;
    if (!steps) return;
    // Measured from the newest value, a constant has a spread of exactly 0.
    const double newest = values[steps - 1];
    const auto known = [](double x) { return x == x ? x : 0.0; };
    const double count = sum(steps, [&](size_t t) { return values[t] == values[t] ? 1.0 : 0.0; });
    centre = newest + sum(steps, [&](size_t t) { return known(values[t] - newest); }) / count;
    spread = sum(steps, [&](size_t t) { return known(std::abs(values[t] - centre)); }) / count;
    seen = size_t(count);
  }
};

// Writes the scaled values to x, with 0 in the holes, and 1 to `seen` where there is a value.
template <class Number>
Moments standardize(const double* values, size_t steps, Number* x, Number* seen) {
  const Moments moments(values, steps);
  const double centre = moments.centre, scale = moments.spread > 0 ? 1 / moments.spread : 1;
  for (size_t t = 0; t < steps; ++t) {
    const float scaled = float((values[t] - centre) * scale);
    x[t] = scaled == scaled ? scaled : 0.f;
    seen[t] = scaled == scaled ? 1.f : 0.f;
  }
  return moments;
}

}  // namespace seqserve::forecast
