// Theta and damped exponential smoothing. The twin of graph/classical.py.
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

// The origins that forecasts may start from.
enum class Origins { kAll, kNewest };

// A grid of smoothers, averaged by their likelihood: the first five are Theta's.
class Smoothers {
 public:
  double slope;
  Doubles theta_level, damped_level, damped_trend;  // after each step that is an origin

  Smoothers(const Doubles& y, const Window& window, Origins origins)
      : slope(long_run_slope(y, window)),
        theta_level(y.size()),
        damped_level(y.size()),
        damped_trend(y.size()) {
    const size_t earlier = origins == Origins::kAll ? y.size() - 1 : 0;
    std::vector<Lanes> levels(earlier), trends(earlier);
    Lanes level, trend{}, squares{};
    level.fill(y[0]);
    double count = 1;
    for (size_t t = 1; t < y.size(); ++t) {
      if (earlier) levels[t - 1] = level, trends[t - 1] = trend;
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
    }
    Lanes weights;
    weigh(squares, count, 0, kThetas, weights);
    weigh(squares, count, kThetas, kSmoothers, weights);
    const auto combine = [&](size_t t, const Lanes& own_level, const Lanes& own_trend) {
      theta_level[t] = dot(weights, own_level, 0, kThetas);
      damped_level[t] = dot(weights, own_level, kThetas, kSmoothers);
      damped_trend[t] = dot(weights, own_trend, kThetas, kSmoothers);
    };
    for (size_t t = 0; t < earlier; ++t) combine(t, levels[t], trends[t]);
    combine(y.size() - 1, level, trend);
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
