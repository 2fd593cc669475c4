// Theta and damped smoothing with their season. The twin of `Methods` in graph/classical.py.
#pragma once

#include "classical/decomposition.h"
#include "classical/smoothing.h"

namespace seqserve::classical {

// Four numbers of steps ahead. The first `advance` makes them 1 to 4.
struct Lead {
  Quad steps = kPlaces - 3;
  Quad bends = {};      // the local trend's part in a forecast, beyond that in the next step's
  size_t lags[4] = {};  // the least whole seasons that cover the steps
  size_t last = 0;      // of the steps

  void advance(size_t season) {
    bends = add_up(last ? damping_ : damping_ * Quad{0, 1, 1, 1}, bends);
    steps += 4, damping_ *= kDamping * kDamping * kDamping * kDamping;
    size_t lag = lags[3];
    for (size_t& each : lags) each = lag += ++last > lag ? season : 0;
  }

  // Takes, from an array by age, the newest steps at the same places in the season.
  Quad take_seasonal(const double* x) const {
    return Quad{x[lags[0] + 3 - last], x[lags[1] + 2 - last], x[lags[2] + 1 - last],
                x[lags[3] - last]};
  }

 private:
  Quad damping_ = {1, kDamping, kDamping * kDamping, kDamping * kDamping * kDamping};
};

// Working memory for one window after another.
class Methods {
  const Arrays memory_;

 public:
  Decomposition seasonal;
  const Smoothers smooth;
  double* const adjusted = memory_[0];  // the values without their season, slope and highest level

  Methods(size_t most_steps, size_t most_origins)
      : memory_(1, most_steps), seasonal(most_steps), smooth(most_origins) {}

  // The window has a value, and `season` and `origins` are 1 to its size.
  void fit(const Window& window, size_t season, size_t origins);

  // Writes four forecasts of each method, from the newest step.
  void forecast(const Lead& lead, double* theta, double* damped) const {
    const Quad effects = lead.take_seasonal(seasonal.effect), drift = slope_ * lead.steps;
    const Quad bend = smooth.bend[0] * lead.bends;
    store(theta, seasonal.restore(smooth.theta[0] + drift + high_, effects));
    store(damped, seasonal.restore(smooth.damped[0] + drift + bend + high_, effects));
  }

  // Writes the window with Theta's level in its holes, and returns it. It needs every origin.
  const double* fill_holes(const Window& window, double* filled) const {
    for (size_t age = 0; age < window.size; age += 4) {
      const Quad level = load(smooth.theta + age) - slope_ * places_from(age) + high_;
      const Quad fitted = seasonal.restore(level, load(seasonal.effect + age));
      store(filled + age, load(window.known + age) > 0 ? load(window.x + age) : fitted);
    }
    store(filled + window.size, kZeros);
    return filled;
  }

 private:
  double high_ = 0, slope_ = 0;
};

}  // namespace seqserve::classical
