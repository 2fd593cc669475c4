// What all parts of the detector share.
//
// Each part that outlives a call is a struct of doubles alone, and starts as zeros. Those structs
// are the caller's `state`, so any of their numbers may be forged: one becomes an index only
// through `index_below`, and is sorted only by `sort_few`. Neither minds NaN.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

namespace seqserve::anomalies {

// Evidence is counted as surprise: minus the logarithm of its chance. This is the default level's.
constexpr double kPage = 9.210340371976184;
constexpr double kRare = 6.907755278982137;  // a chance of 1 in 1,000
constexpr double kTiny = 1e-100;

inline double square(double x) { return x * x; }
inline double clip(double x, double limit) { return std::max(-limit, std::min(x, limit)); }
inline double sign(double x) { return (x > 0) - (x < 0); }

// A score is 1 minus the chance. Chances under one in a million are pressed together, so that the
// worst steps still differ in a double.
constexpr double kPressed = 14;
inline double score_of(double surprise) {
  if (surprise > kPressed)
    surprise = kPressed + 2 * std::log1p(std::min(surprise - kPressed, 1e4) / 2);
  return surprise < 0 ? 0 : -std::expm1(-surprise);
}
inline double surprise_at(double score) {
  const double surprise = -std::log1p(-score);
  return surprise > kPressed ? kPressed + 2 * std::expm1(std::min(surprise - kPressed, 11.0) / 2)
                             : surprise;
}

inline size_t index_below(double x, size_t limit) {
  return x >= limit ? limit - 1 : x > 0 ? size_t(x) : 0;
}

inline void sort_few(double* numbers, size_t count) {
  for (size_t i = 1; i < count; ++i) {
    const double number = numbers[i];
    size_t at = i;
    for (; at && numbers[at - 1] > number; --at) numbers[at] = numbers[at - 1];
    numbers[at] = number;
  }
}

}  // namespace seqserve::anomalies
