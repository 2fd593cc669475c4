// Theta and damped exponential smoothing. The twin of graph/classical.py.
#pragma once

#include "classical/window.h"

namespace seqserve::classical {

constexpr double kDamping = 0.9;

// The least-squares slope of y over time, of which an unsteady series keeps half.
inline double fit_slope(const double* y, const Window& window) {
  Quad ages = {}, covariance = {}, variance = {}, pairs = {}, squares = {};
  for (size_t age = 0; age < window.size; age += 4) {
    ages += load(window.known + age) * places_from(age);
  }
  const double middle = total(ages) / window.count;
  for (size_t age = 0; age < window.size; age += 4) {
    const Quad offset = load(window.known + age) * (middle - places_from(age));
    covariance += offset * load(y + age), variance += offset * offset;
  }
  const double slope = total(covariance) / (total(variance) + 2);
  for (size_t age = 0; age < window.size; age += 4) {
    const Quad both = load(window.known + age) * load(window.known + age + 1);
    const Quad change = load(y + age) - load(y + age + 1) - slope;
    pairs += both, squares += both * change * change;
  }
  const double evidence = slope * slope * total(pairs);
  const double noise = 0.7 * ratio(total(squares), total(pairs)) + 1e-18;
  return slope * (1 + evidence / (evidence + noise)) / 2;
}

// A grid of smoothers, one in each lane, averaged by their likelihood.
//
// They read values that have lost their slope. Each holds what it expects next, and the part of
// that which is its local trend, so that a step waits for only three operations.
class Smoothers {
  const Arrays memory_;

 public:
  // By the origin's age: what each method expects next, and the damped one's local trend.
  double *const theta = memory_[0], *const damped = memory_[1], *const bend = memory_[2];

  explicit Smoothers(size_t most_origins) : memory_(3, most_origins), states_(most_origins) {}

  // Keeps the newest `origins`, of which there are 1 to the window's size.
  void fit(const double* z, const Window& window, size_t origins) const {
    const Quad first = splat(z[window.size - 1]);
    Quad expected[] = {first, first, first, first}, trend[kQuads] = {}, squares[kQuads] = {};
    State* const states = states_.data();
    const auto keep = [&](size_t age) {
      for (size_t q = 0; q < kQuads; ++q) states[age].expected[q] = expected[q];
      for (size_t q = 1; q < kQuads; ++q) states[age].trend[q] = trend[q];
    };
    const auto step = [&](size_t age, double least_gain) {
      if (age + 1 < origins) keep(age + 1);
      const bool known = window.known[age];
      for (size_t q = 0; q < kQuads; ++q) {
        const Quad error = z[age] - expected[q];
        if (q) trend[q] *= kDamping, expected[q] += trend[q];
        if (!known) continue;
        const Quad trend_gain = kDamping * kLevelGains[q] * kTrendGains[q];
        const Quad gain = least_gain ? max(kLevelGains[q], splat(least_gain)) : kLevelGains[q];
        expected[q] += (gain + trend_gain) * error, squares[q] += error * error;
        if (q) trend[q] += trend_gain * error;
      }
    };
    size_t age = window.size - 1;
    for (double count = 1; age && count < 1 / kLevelGains[0][0];) {
      count += window.known[--age];
      step(age, 1 / count);  // a slow smoother starts as the mean so far
    }
    while (age) step(--age, 0);
    keep(0);
    average(squares, size_t(window.count) - 1, origins);
  }

 private:
  // Theta's smoothers have no local trend: the first quad, and the last one's first lane.
  static constexpr size_t kQuads = 4;
  static constexpr Quad kSlow = {.1, .2, .4, .7};
  static constexpr Quad kLevelGains[kQuads] = {kSlow, kSlow, kSlow, kOnes};
  static constexpr Quad kTrendGains[kQuads] = {
      kZeros, {.03, .03, .03, .03}, {.3, .3, .3, .3}, {0, .03, .3, .3}};  // the last is spare

  struct State {
    Quad expected[kQuads], trend[kQuads];
  };

  void average(const Quad (&squares)[kQuads], size_t errors, size_t origins) const {
    const Quad last = squares[3];
    const double of_theta = std::min(least(squares[0]), last[0]);
    const double of_damped = std::min({least(min(squares[1], squares[2])), last[1], last[2]});
    Quad powers[kQuads], weights[kQuads];
    for (size_t q = 0; q < kQuads; ++q) {
      const Quad best = kTrendGains[q] > 0 ? splat(of_damped) : splat(of_theta);
      powers[q] = sqrt((best + 1e-8) / (squares[q] + 1e-8)), weights[q] = kOnes;
    }
    for (; errors; errors /= 2) {  // raises each to the power of `errors`
      for (size_t q = 0; q < kQuads; ++q) {
        if (errors % 2) weights[q] *= powers[q];
        powers[q] *= powers[q];
      }
    }
    const Quad fast_theta = weights[3] * Quad{1, 0, 0, 0}, fast = weights[3] * Quad{0, 1, 1, 0};
    const Quad of_thetas = weights[0] + fast_theta, of_others = weights[1] + weights[2] + fast;
    const Quad scales = 1 / totals(of_thetas, of_others, of_others, of_others);
    const auto weigh_damped = [&](const Quad(&x)[kQuads]) {
      return weights[1] * x[1] + weights[2] * x[2] + fast * x[3];
    };
    for (size_t age = 0; age < origins; ++age) {
      const auto& [expected, trend] = states_[age];
      const Quad thetas = weights[0] * expected[0] + fast_theta * expected[3];
      const Quad bends = weigh_damped(trend);
      const Quad means = totals(thetas, weigh_damped(expected), bends, bends) * scales;
      theta[age] = means[0], damped[age] = means[1], bend[age] = means[2];
    }
    for (double* each : {theta, damped, bend}) store(each + origins, kZeros);
  }

  const ScratchArray<State> states_;
};

}  // namespace seqserve::classical
