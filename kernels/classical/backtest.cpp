#include "classical/backtest.h"

namespace seqserve::classical {

constexpr double kTargetDecay = 0.95, kLeastFreedom = 0.3;

// Newest first. The list ends with one that is older than the window.
inline void Backtest::choose_targets(const Window& window, size_t stride) {
  Target* next = targets_.data();
  double recency = 1;
  for (size_t i = 0; i < wanted_ && i * stride < window.size; ++i, recency *= kTargetDecay) {
    const size_t age = i * stride;
    if (!window.known[age]) continue;
    const double freedom = std::max(1 - methods_.seasonal.leverage[age], kLeastFreedom);
    *next++ = {age, window.x[age], recency, methods_.adjusted[age],
               recency * methods_.seasonal.factor(age) / freedom};
  }
  next->age = window.size;
}

// Adds up the weighted errors at four leads, and returns the weights' sum.
inline Quad Backtest::add_errors(const Window& window, const double* filled, const Lead& lead,
                                 Quad (&sums)[kMethods]) const {
  const Smoothers& smooth = methods_.smooth;
  const Target* target = targets_.data();
  const size_t steps = lead.last - 3;
  Quad weights = {};
  const auto add = [&](Mask inside, const auto& source) {
    const size_t origin = target->age + steps;
    const Quad damped = load(smooth.damped + origin) + load(smooth.bend + origin) * lead.bends;
    const Quad naive = {filled[source(0)], filled[source(1)], filled[source(2)], filled[source(3)]};
    const Quad weight = where(inside, splat(target->weight));
    const Quad adjusted_weight = where(inside, splat(target->adjusted_weight));
    sums[0] += adjusted_weight * abs(load(smooth.theta + origin) - target->adjusted);
    sums[1] += adjusted_weight * abs(damped - target->adjusted);
    sums[2] += weight * abs(naive - target->actual);
    weights += weight;
  };
  for (; target->age + lead.lags[3] < window.size; ++target) {
    add(~Mask{}, [&](size_t i) { return target->age + lead.lags[i]; });
  }
  // Where the season before is out of the window, seasonal naive takes the origin's value.
  for (; target->age + steps < window.size; ++target) {
    add(places_from(target->age + steps) < double(window.size), [&](size_t i) {
      const size_t seasonal = target->age + lead.lags[i];
      return seasonal < window.size ? seasonal : target->age + steps + i;
    });
  }
  return weights;
}

SEQSERVE_WIDE void Backtest::run(const Window& window, size_t season) {
  const size_t stride = wanted_ ? std::max<size_t>(1, 2 * season / wanted_) : 1;
  const bool whole = window.count == window.size;
  const size_t origins = std::min(window.size, wanted_ * stride + round_up(horizon_, 4));
  methods_.fit(window, season, whole ? origins : window.size);
  const double* filled = whole ? window.x : methods_.fill_holes(window, filled_[0]);
  choose_targets(window, stride);

  Lead lead;
  double first[kMethods] = {};
  for (size_t h = 0; h < horizon_; h += 4) {
    lead.advance(season);
    methods_.forecast(lead, forecasts[0] + h, forecasts[1] + h);
    store(forecasts[2] + h, lead.take_seasonal(filled));
    Quad sums[kMethods] = {};
    const Quad weights = add_errors(window, filled, lead, sums);
    const Quad growth = sqrt(lead.steps), scale = 1 / (weights + 1);
    for (size_t m = 0; m < kMethods; ++m) {
      if (!h) first[m] = ratio(sums[m][0], weights[0]);
      store(errors[m] + h, (sums[m] + first[m] * growth) * scale);
    }
  }
}

}  // namespace seqserve::classical
