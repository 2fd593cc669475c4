// Exponential smoothers at several rates, each with a running loss, so that the best can speak.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

namespace seqserve::anomalies {

constexpr double kOutlier = 3.5;  // in standard deviations, as are the other limits on errors

inline double square(double x) { return x * x; }
inline double clip(double x, double limit) { return std::max(-limit, std::min(x, limit)); }

struct Smoothers {
  static constexpr int kCount = 4;
  static constexpr double kRates[kCount] = {0.01, 0.1, 0.4, 1};
  static constexpr double kLossMemory = 1 - 1.0 / 96;

  std::array<double, kCount> levels{}, losses{};

  int best() const { return std::min_element(losses.begin(), losses.end()) - losses.begin(); }

  // No error counts for more than `limit`.
  void add_losses(double x, double limit) {
    for (int i = 0; i < kCount; ++i) {
      losses[i] = kLossMemory * losses[i] + std::min(square(x - levels[i]), square(limit));
    }
  }

  // A `least_rate` of 1 / n makes the slow ones plain means over their first steps.
  void follow(double x, double least_rate) {
    for (int i = 0; i < kCount; ++i) levels[i] += std::max(kRates[i], least_rate) * (x - levels[i]);
  }

  void jump_to(double x) { levels.fill(x); }
};

}  // namespace seqserve::anomalies
