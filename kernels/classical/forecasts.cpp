// ClassicalForecastsV1. Its twin, with the shapes and reasons, is graph/classical/forecasts.py.
#include "classical/methods.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

constexpr double kTargetDecay = 0.95, kLeastFreedom = 0.3;

// A recent step that the backtest forecasts from earlier origins.
struct Target {
  size_t step;
  double weight, inflated;  // the second makes up for what the seasonal index saw of it
};

std::vector<Target> recent_targets(const Window& window, const Doubles& leverage, size_t season,
                                   size_t count) {
  std::vector<Target> targets;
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
void run(const Window& window, size_t season, size_t horizon, size_t backtest, const Write& write) {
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

Kernel classical_forecasts(const Node& node) {
  const size_t steps = node.count("window"), horizon = node.count("horizon");
  return [=, backtest = node.count("backtest")](const Call& call) {
    const Channels in(call, steps);
    const Tensor seasons = call.input("seasons").expect({kFree, kFree});
    const size_t item_stride = broadcast_stride(seasons, 0, in.items) * seasons.sizes[1];
    const size_t channel_stride = broadcast_stride(seasons, 1, in.channels);
    double* forecasts = call.output<double>(0, {in.items, kMethods, horizon, in.channels});
    double* errors = call.output<double>(1, {in.items, kMethods, horizon, in.channels});
    in.each([&](size_t item, size_t channel, const Window& window) {
      const auto write = [&](size_t h, const Triple& forecast, const Triple& error) {
        for (size_t m = 0; m < kMethods; ++m) {
          const size_t at = ((item * kMethods + m) * horizon + h) * in.channels + channel;
          forecasts[at] = forecast[m] * window.unit, errors[at] = error[m] * window.unit;
        }
      };
      if (!window.size()) {
        for (size_t h = 0; h < horizon; ++h) write(h, {}, {});
        return;
      }
      const int32_t season = seasons.as<int32_t>()[item * item_stride + channel * channel_stride];
      const bool fits = season >= 1 && size_t(season) <= window.size();
      run(window, fits ? season : 1, horizon, backtest, write);
    });
  };
}

const Register registered({{"ClassicalForecastsV1",
                            {{"values", kDouble}, {"lengths", kInt32}, {"seasons", kInt32}},
                            classical_forecasts,
                            {kDouble, kDouble}}});

}  // namespace
}  // namespace seqserve::ort
