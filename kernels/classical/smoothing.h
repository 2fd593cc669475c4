// Theta and damped exponential smoothing. The twin of graph/classical/smoothing.py.
#pragma once

#include <array>

#include "classical/window.h"

namespace seqserve::classical {

constexpr double kDamping = 0.9;

// The least-squares slope, of which an unsteady series keeps half.
inline double long_run_slope(const Doubles& y, const Window& window) {
  double middle = 0, covariance = 0, variance = 2;
  for (size_t t = 0; t < y.size(); ++t) middle += window.known[t] * t;
  middle /= window.count;
  for (size_t t = 0; t < y.size(); ++t) {
    const double offset = window.known[t] * (t - middle);
    covariance += offset * y[t], variance += offset * offset;
  }
  const double slope = covariance / variance;
  double pairs = 0, squares = 0;
  for (size_t t = 1; t < y.size(); ++t) {
    const double both = window.known[t] * window.known[t - 1], change = y[t] - y[t - 1] - slope;
    pairs += both, squares += both * change * change;
  }
  const double evidence = slope * slope * pairs;
  return slope * (1 + evidence / (evidence + 0.7 * ratio(squares, pairs) + 1e-18)) / 2;
}

// A grid of smoothers, averaged by their likelihood: the first five are Theta's.
class Smoothers {
 public:
  double slope;
  Doubles theta_level, damped_level, damped_trend;  // after each step

  Smoothers(const Doubles& y, const Window& window)
      : slope(long_run_slope(y, window)),
        theta_level(y.size()),
        damped_level(y.size()),
        damped_trend(y.size()) {
    std::vector<Lanes> levels(y.size()), trends(y.size());
    Lanes level, trend{}, squares{};
    level.fill(y[0]);
    levels[0] = level;
    double count = 1;
    for (size_t t = 1; t < y.size(); ++t) {
      const double known = window.known[t], value = y[t], drift = slope;
      count += known;
      const double least_gain = 1 / count;  // a slow smoother starts as the mean so far
      for (size_t i = 0; i < kLanes; ++i) {
        const double damped = kDamping * trend[i], expected = level[i] + drift + damped;
        const double error = (value - expected) * known, gain = kLevelGains[i];
        level[i] = expected + (gain > least_gain ? gain : least_gain) * error;
        trend[i] = damped + gain * kTrendGains[i] * error;
        squares[i] += error * error;
      }
      levels[t] = level, trends[t] = trend;
    }
    Lanes weights;
    weigh(squares, count, 0, kThetas, weights);
    weigh(squares, count, kThetas, kSmoothers, weights);
    for (size_t t = 0; t < y.size(); ++t) {
      theta_level[t] = dot(weights, levels[t], 0, kThetas);
      damped_level[t] = dot(weights, levels[t], kThetas, kSmoothers);
      damped_trend[t] = dot(weights, trends[t], kThetas, kSmoothers);
    }
  }

 private:
  static constexpr size_t kThetas = 5, kSmoothers = 15, kLanes = 16;  // one spare, to vectorize
  using Lanes = std::array<double, kLanes>;
  static constexpr Lanes kLevelGains = {.1, .2, .4, .7, 1, .1, .2, .4, .7, 1, .1, .2, .4, .7, 1};
  static constexpr Lanes kTrendGains = {0, 0, 0, 0, 0, .03, .03, .03, .03, .03, .3, .3, .3, .3, .3};

  static void weigh(const Lanes& squares, double count, size_t first, size_t end, Lanes& weights) {
    const double least = *std::min_element(&squares[first], &squares[end]);
    double total = 0;
    for (size_t i = first; i < end; ++i) {
      total += weights[i] = std::pow((least + 1e-8) / (squares[i] + 1e-8), (count - 1) / 2);
    }
    for (size_t i = first; i < end; ++i) weights[i] /= total;
  }

  static double dot(const Lanes& a, const Lanes& b, size_t first, size_t end) {
    double sum = 0;
    for (size_t i = first; i < end; ++i) sum += a[i] * b[i];
    return sum;
  }
};

}  // namespace seqserve::classical
