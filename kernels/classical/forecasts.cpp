// ClassicalForecastsV1. Its twin, with the shapes and reasons, is graph/classical.py.
#include "classical/backtest.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

struct Forecaster {
  const Channels& in;
  const Seasons& seasons;
  size_t horizon, targets;
  double *forecasts, *errors;
};

SEQSERVE_WIDE void forecast_rows(const Forecaster& job, size_t first, size_t count) {
  const size_t channels = job.in.channels, horizon = job.horizon;
  Window window(job.in.most_steps());
  Backtest backtest(job.in.most_steps(), horizon, job.targets);
  for (size_t row = first; row < first + count; ++row) {
    const size_t item = row / channels, channel = row % channels;
    job.in.read(item, channel, window);
    if (window.size) backtest.run(window, job.seasons.of(item, channel, window));
    for (size_t m = 0; m < kMethods; ++m) {
      for (size_t h = 0; h < horizon; h += 4) {
        const size_t at = ((item * kMethods + m) * horizon + h) * channels + channel;
        const auto write = [&](double* out, const Arrays& found) {
          const Quad scaled = window.size ? load(found[m] + h) * window.unit : kZeros;
          scatter(out + at, channels, horizon - h, scaled);
        };
        write(job.forecasts, backtest.forecasts), write(job.errors, backtest.errors);
      }
    }
  }
}

Kernel classical_forecasts(const Node& node) {
  const size_t steps = node.count("window"), horizon = node.count("horizon");
  return [=, targets = node.count("backtest", 0)](const Call& call) {
    const Channels in(call, steps);
    const Seasons seasons(call, in);
    double* forecasts = call.output<double>(0, {in.items, kMethods, horizon, in.channels});
    double* errors = call.output<double>(1, {in.items, kMethods, horizon, in.channels});
    const Forecaster job = {in, seasons, horizon, targets, forecasts, errors};
    in.each_piece([&](size_t first, size_t count) { forecast_rows(job, first, count); });
  };
}

const Register registered({{"ClassicalForecastsV1",
                            {{"values", kDouble}, {"lengths", kInt32}, {"seasons", kInt32}},
                            classical_forecasts,
                            {kDouble, kDouble}}});

}  // namespace
}  // namespace seqserve::ort
