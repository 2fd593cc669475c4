// Theta, damped smoothing and seasonal naive. The twin of `Methods` in
// graph/classical.py.
#pragma once

#include "classical/decomposition.h"
#include "classical/smoothing.h"

namespace seqserve::classical {

constexpr size_t kMethods = 3;
using Triple = std::array<double, kMethods>;  // Theta, damped smoothing, seasonal naive

// A number of steps ahead.
struct Lead {
  size_t steps = 0, seasonal_lag = 0;
  double damping = 1, damped_steps = 0;

  void advance(size_t season) {
    if (++steps > seasonal_lag) seasonal_lag += season;
    damping *= kDamping, damped_steps += damping;
  }
};

// The three methods, fitted to a window that has a value. `season` is 1 to the window's size.
// Seasonal naive fills its holes from Theta's past levels, so it needs `Origins::kAll`.
class Methods {
 public:
  Methods(const Window& window, size_t season, size_t horizon, Origins origins = Origins::kAll)
      : seasonal(window, season, horizon),
        high_(window.high),
        smooth_(adjusted(window), window, origins),
        filled_(window.x) {
    for (size_t t = 1; t < window.size(); ++t) {
      if (!window.known[t]) filled_[t] = restore(smooth_.theta_level[t], t);
    }
  }

  Triple forecast(size_t origin, const Lead& lead) const {
    const size_t t = origin + lead.steps;
    const double drift = smooth_.slope * lead.steps;
    const double bend = smooth_.damped_trend[origin] * lead.damped_steps;
    return {restore(smooth_.theta_level[origin] + drift, t),
            restore(smooth_.damped_level[origin] + drift + bend, t),
            filled_[t >= lead.seasonal_lag ? t - lead.seasonal_lag : origin]};
  }

  const Decomposition seasonal;

 private:
  Doubles adjusted(const Window& window) const {
    Doubles y(window.size());
    for (size_t t = 0; t < y.size(); ++t) {
      y[t] = ((window.x[t] - seasonal.shift[t]) / seasonal.factor[t] - high_) * window.known[t];
    }
    return y;
  }

  double restore(double y, size_t t) const {
    return (y + high_) * seasonal.factor[t] + seasonal.shift[t];
  }

  const double high_;
  const Smoothers smooth_;
  Doubles filled_;
};

}  // namespace seqserve::classical
