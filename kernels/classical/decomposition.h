// Seasonal indices by classical decomposition. The twin of graph/classical.py.
#pragma once

#include "classical/window.h"

namespace seqserve::classical {

// Working memory for one window after another. A step's phase is its age, modulo the season.
class Decomposition {
  const Arrays memory_;

 public:
  bool positive = false;  // if so, a value is its adjusted one times its effect, and else plus it
  double* const effect = memory_[0];
  double* const leverage = memory_[1];  // how much of a step's own noise its index has absorbed

  explicit Decomposition(size_t most_steps) : memory_(6, most_steps + 1) {}

  void fit(const Window& window, size_t season) {
    const bool seasonal = season > 1 && 2 * window.count >= 3 * season;
    positive = seasonal && window.low > 0;
    if (seasonal) {
      detrend(window, season);
      fit_indices(window, season);
    } else {
      std::fill_n(effect, window.size + 4, 0), std::fill_n(leverage, window.size, 0);
    }
  }

  double factor(size_t age) const { return positive ? effect[age] : 1; }
  Quad remove(Quad x, Quad effects) const { return positive ? x / effects : x - effects; }
  Quad restore(Quad y, Quad effects) const { return positive ? y * effects : y + effects; }

 private:
  static constexpr double kCycleDecay = 0.75, kEdgeWeight = 0.5, kOutlier = 3, kLeastFactor = 0.05;

  // Writes each step's distance from the centred moving average, and its weight within its cycle.
  void detrend(const Window& window, size_t season) const {
    const size_t n = window.size, wide = season / 2, narrow = (season - 1) / 2, last = n - 1 - wide;
    double *sums = index_, *counts = inverse_, *trends = effect;  // all are free until later
    Quad sum = {}, count = {};
    sums[0] = counts[0] = 0;
    for (size_t age = 0; age < n + 4; age += 4) {
      const Quad known = load(window.known + age);
      store(sums + age + 1, sum = add_up((load(window.x + age) - window.high) * known, sum));
      store(counts + age + 1, count = add_up(known, count));
    }
    for (size_t centre = wide; centre <= last; centre += 4) {
      const auto around = [&](const double* running) {
        return load(running + centre + wide + 1) - load(running + centre - wide) +
               (load(running + centre + narrow + 1) - load(running + centre - narrow));
      };
      store(trends + centre, window.high + ratio(around(sums), around(counts)));
    }
    const Quad newest = splat(trends[wide]), oldest = splat(trends[last]);
    for (size_t age = 0; age < n; age += 4) {
      const Mask early = places_from(age)<double(wide), late = places_from(age)> double(last);
      const Quad trend = early ? newest : late ? oldest : load(trends + age);
      const Quad distance = load(window.x + age) - trend;
      store(distance_ + age, positive ? distance * ratio(splat(window.high), trend) : distance);
      store(weight_ + age,
            load(window.known + age) * ((early | late) ? splat(kEdgeWeight) : kOnes));
    }
    store(distance_ + round_up(n, 4), kZeros), store(weight_ + round_up(n, 4), kZeros);
  }

  void fit_indices(const Window& window, size_t season) const {
    // Calls visit(age, weights, distances) on four phases in each cycle.
    const auto each_cycle = [&](size_t phase, const auto& visit) {
      Quad recency = where(places_from(phase) < double(season), kOnes);
      for (size_t age = phase; age < window.size; age += season, recency *= kCycleDecay) {
        visit(age, load(weight_ + age) * recency, load(distance_ + age));
      }
    };
    Quad sizes = {}, totals = {};
    for (size_t phase = 0; phase < season; phase += 4) {
      Quad weights = {}, sum = {};
      each_cycle(phase, [&](size_t, Quad w, Quad x) { weights += w, sum += w * x; });
      const Quad inverse = ratio(kOnes, weights), usual = sum * inverse;
      each_cycle(phase, [&](size_t, Quad w, Quad x) { sizes += w * abs(x - usual); });
      store(inverse_ + phase, inverse), store(index_ + phase, usual), totals += weights;
    }

    const double limit = kOutlier * ratio(total(sizes), total(totals));
    Quad squares = {}, freedom = {}, uncertainty = {}, indices = {};
    for (size_t phase = 0; phase < season; phase += 4) {
      const Quad inverse = load(inverse_ + phase), usual = load(index_ + phase);
      Quad shift = {};
      each_cycle(phase, [&](size_t, Quad w, Quad x) {
        shift += w * inverse * clamp(x - usual, -limit, limit);
      });
      each_cycle(phase, [&](size_t, Quad w, Quad x) {
        const Quad share = w * inverse, residual = clamp(x - usual, -limit, limit) - shift;
        squares += w * residual * residual;
        freedom += w * (1 - share), uncertainty += share * share;
      });
      store(index_ + phase, usual + shift), indices += usual + shift;
    }

    const double mean = total(indices) / double(season);
    Quad signals = {};
    for (size_t phase = 0; phase < season; phase += 4) {
      const Quad index = where(load(inverse_ + phase) > 0, load(index_ + phase) - mean);
      store(index_ + phase, index), signals += index * index;
    }
    const double noise = total(squares) / (total(freedom) + 1e-9) * total(uncertainty);
    const double kept = std::max(0.0, total(signals) - noise) / (total(signals) + 1e-12);
    // From the last phases to the first, which overwrite the lanes that lay past the season.
    store(effect + window.size, kOnes);
    for (size_t phase = round_up(season, 4); phase;) {
      phase -= 4;
      const Quad index = kept * load(index_ + phase), shares = kept * load(inverse_ + phase);
      const Quad effects = positive ? max(1 + index / window.high, splat(kLeastFactor)) : index;
      each_cycle(phase, [&](size_t age, Quad w, Quad) {
        store(effect + age, effects), store(leverage + age, w * shares);
      });
    }
  }

  double *const distance_ = memory_[2], *const weight_ = memory_[3];
  double *const index_ = memory_[4], *const inverse_ = memory_[5];  // by phase; 1 / its weight
};

}  // namespace seqserve::classical
