// Seasonal indices by classical decomposition. The twin of graph/classical.py.
#pragma once

#include "classical/window.h"

namespace seqserve::classical {

// value = adjusted * factor + shift, for each step of the window and of the horizon after it.
struct Decomposition {
  Doubles factor, shift;
  Doubles leverage;  // how much of a step's own noise its index has absorbed

  Decomposition(const Window& window, size_t season, size_t horizon)
      : factor(window.size() + horizon, 1), shift(factor.size()), leverage(window.size()) {
    if (season > 1 && 2 * window.count >= 3 * season) fit(window, season);
  }

 private:
  static constexpr double kCycleDecay = 0.75, kEdgeWeight = 0.5, kOutlier = 3, kLeastFactor = 0.05;

  // Calls visit(t, phase) on each step below `steps`.
  template <class Visit>
  static void each_step(size_t steps, size_t season, const Visit& visit) {
    for (size_t t = 0, phase = 0; t < steps; ++t) {
      visit(t, phase);
      if (++phase == season) phase = 0;
    }
  }

  // Each step's distance from the centred moving average, and its weight.
  static void detrend(const Window& window, size_t season, Doubles& distance, Doubles& weight) {
    const size_t n = window.size(), wide = season / 2, narrow = (season - 1) / 2;
    Doubles sums(n + 1), counts(n + 1);
    for (size_t t = 0; t < n; ++t) {
      sums[t + 1] = sums[t] + (window.x[t] - window.high) * window.known[t];
      counts[t + 1] = counts[t] + window.known[t];
    }
    double recency = 1;
    each_step(n, season, [&](size_t age, size_t phase) {
      if (age && !phase) recency *= kCycleDecay;
      const size_t t = n - 1 - age, centre = std::clamp(t, wide, n - 1 - wide);
      const auto around = [&](const Doubles& running) {
        return running[centre + wide + 1] - running[centre - wide] +
               (running[centre + narrow + 1] - running[centre - narrow]);
      };
      const double trend = window.high + ratio(around(sums), around(counts));
      distance[t] = window.x[t] - trend;
      if (window.low > 0) distance[t] *= ratio(window.high, trend);
      weight[t] = window.known[t] * recency * (centre == t ? 1 : kEdgeWeight);
    });
  }

  void fit(const Window& window, size_t season) {
    const size_t n = window.size();
    Doubles distance(n), weight(n), totals(season), share(n), index(season);
    detrend(window, season, distance, weight);
    each_step(n, season, [&](size_t t, size_t phase) { totals[phase] += weight[t]; });
    each_step(n, season, [&](size_t t, size_t p) { share[t] = ratio(weight[t], totals[p]); });
    const auto average = [&] {
      std::fill(index.begin(), index.end(), 0);
      each_step(n, season, [&](size_t t, size_t p) { index[p] += share[t] * distance[t]; });
    };

    average();
    double size = 0, total = 0;
    each_step(n, season, [&](size_t t, size_t phase) {
      size += weight[t] * std::abs(distance[t] - index[phase]), total += weight[t];
    });
    const double limit = kOutlier * ratio(size, total);
    each_step(n, season, [&](size_t t, size_t phase) {
      distance[t] = index[phase] + std::max(-limit, std::min(distance[t] - index[phase], limit));
    });
    average();

    double squares = 0, freedom = 1e-9, uncertainty = 0, mean = 0, signal = 0;
    each_step(n, season, [&](size_t t, size_t phase) {
      const double residual = distance[t] - index[phase];
      squares += weight[t] * residual * residual;
      freedom += weight[t] * (1 - share[t]), uncertainty += share[t] * share[t];
    });
    for (const double each : index) mean += each / season;
    for (size_t phase = 0; phase < season; ++phase) {
      index[phase] = totals[phase] > 0 ? index[phase] - mean : 0;
      signal += index[phase] * index[phase];
    }
    const double kept = std::max(0.0, signal - squares / freedom * uncertainty) / (signal + 1e-12);
    each_step(factor.size(), season, [&](size_t t, size_t phase) {
      if (window.low > 0) {
        factor[t] = std::max(1 + kept * index[phase] / window.high, kLeastFactor);
      } else {
        shift[t] = kept * index[phase];
      }
    });
    for (size_t t = 0; t < n; ++t) leverage[t] = kept * share[t];
  }
};

}  // namespace seqserve::classical
