// ClassicalForecastsV1. Its twin, with the shapes and reasons, is graph/classical.py.
#include "classical/backtest.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

Kernel classical_forecasts(const Node& node) {
  const size_t steps = node.count("window"), horizon = node.count("horizon");
  return [=, backtest = node.count("backtest", 0)](const Call& call) {
    const Channels in(call, steps);
    const Seasons seasons(call, in);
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
      forecast_and_backtest(window, seasons.of(item, channel, window), horizon, backtest, write);
    });
  };
}

const Register registered({{"ClassicalForecastsV1",
                            {{"values", kDouble}, {"lengths", kInt32}, {"seasons", kInt32}},
                            classical_forecasts,
                            {kDouble, kDouble}}});

}  // namespace
}  // namespace seqserve::ort
