// The methods' errors over rolling origins. The twin of `Methods.errors` in graph/classical.py.
#pragma once

#include "classical/methods.h"

namespace seqserve::classical {

constexpr double kTargetDecay = 0.95, kLeastFreedom = 0.3;

// A recent step that the backtest forecasts from earlier origins.
struct Target {
  size_t step;
  double weight, inflated;  // the second makes up for what the seasonal index saw of it
};

inline std::vector<Target> recent_targets(const Window& window, const Doubles& leverage,
                                          size_t season, size_t count) {
  std::vector<Target> targets;
  if (!count) return targets;
  targets.reserve(std::min(count, window.size()));
  const size_t stride = std::max<size_t>(1, 2 * season / count);
  double recency = 1;
  for (size_t i = 0; i < count && i * stride < window.size(); ++i, recency *= kTargetDecay) {
    const size_t t = window.size() - 1 - i * stride;
    if (!window.known[t]) continue;
    targets.push_back({t, recency, recency / std::max(1 - leverage[t], kLeastFreedom)});
  }
  return targets;
}

// Calls write(lead, forecasts, errors) for each lead, in the window's units.
template <class Write>
void forecast_and_backtest(const Window& window, size_t season, size_t horizon, size_t backtest,
                           const Write& write) {
  const Methods methods(window, season, horizon);
  const auto targets = recent_targets(window, methods.seasonal.leverage, season, backtest);
  Lead lead;
  Triple first{};
  for (size_t h = 0; h < horizon; ++h) {
    lead.advance(season);
    Triple errors{};
    double total = 0;
    for (const Target& target : targets) {
      if (target.step < lead.steps) break;
      const Triple made = methods.forecast(target.step - lead.steps, lead);
      const double actual = window.x[target.step];
      errors[0] += target.inflated * std::abs(made[0] - actual);
      errors[1] += target.inflated * std::abs(made[1] - actual);
      errors[2] += target.weight * std::abs(made[2] - actual);
      total += target.weight;
    }
    for (size_t m = 0; m < kMethods; ++m) {
      if (!h) first[m] = ratio(errors[m], total);
      errors[m] = (errors[m] + first[m] * std::sqrt(double(lead.steps))) / (total + 1);
    }
    write(h, methods.forecast(window.size() - 1, lead), errors);
  }
}

// The `seasons` input: [items or 1, channels or 1].
class Seasons {
 public:
  Seasons(const ort::Call& call, const Channels& in)
      : seasons_(call.input("seasons").expect({ort::kFree, ort::kFree})),
        item_stride_(broadcast_stride(seasons_, 0, in.items) * seasons_.sizes[1]),
        channel_stride_(broadcast_stride(seasons_, 1, in.channels)) {}

  // One that is longer than the window counts as 1.
  size_t of(size_t item, size_t channel, const Window& window) const {
    const int32_t season = seasons_.as<int32_t>()[item * item_stride_ + channel * channel_stride_];
    return season >= 1 && size_t(season) <= window.size() ? season : 1;
  }

 private:
  const ort::Tensor seasons_;
  const size_t item_stride_, channel_stride_;
};

}  // namespace seqserve::classical
