#include "forecast/seasons.h"

namespace seqserve::forecast {
namespace {

constexpr size_t kTailSteps = 2048, kSampledChannels = 200, kFewCycles = 5;
constexpr double kChance = 3.5, kClear = 0.02, kShallowest = 0.9, kNearBest = 0.15;
constexpr double kRounding = 1e-9;

// For the lags 1, 2, ...: the variance of x[t] - x[t - lag], pooled over channels.
class LagVariances {
 public:
  explicit LagVariances(size_t steps)
      : lags(2 * steps / 3 + 1), steps_(steps), memory_(3 * lags + 2 * steps) {
    variance = memory_.data(), pairs = variance + lags, freedom_ = pairs + lags;
    x_ = freedom_ + lags, seen_ = x_ + steps;
    std::fill_n(variance, 3 * lags, 0.0);
  }

  void add(const double* values) {
    const bool whole = standardize(values, steps_, x_, seen_).seen == steps_;
    double total = 0;  // without holes, the changes sum to the newest values less the oldest
    for (size_t lag = 1; lag <= lags; ++lag) {
      const size_t span = steps_ - lag;
      const auto step = [&](size_t t) { return x_[t + lag] - x_[t]; };
      const auto both = [&](size_t t) { return seen_[t + lag] * seen_[t]; };
      double count = double(span), squared = 0;
      if (whole) {
        total += x_[span] - x_[lag - 1];
        squared = sum(span, [&](size_t t) { return step(t) * step(t); });
      } else {
        count = sum(span, both);
        total = sum(span, [&](size_t t) { return step(t) * both(t); });
        squared = sum(span, [&](size_t t) { return step(t) * step(t) * both(t); });
      }
      count = std::max(count, 1.0);
      variance[lag - 1] += squared - total * total / count;
      freedom_[lag - 1] += count - 1, pairs[lag - 1] += count;
    }
  }

  // `weight` is what one pair counts for.
  void finish(size_t channels, double weight) {
    for (size_t i = 0; i < lags; ++i) {
      variance[i] = std::max(kRounding, variance[i] / std::max(freedom_[i], 1.0));
      pairs[i] = pairs[i] / double(channels) * std::sqrt(double(channels)) * weight;
    }
  }

  double median() const {
    double *sorted = x_, *upper = sorted + lags / 2;
    std::nth_element(sorted, upper, std::copy_n(variance, lags, sorted));
    return lags % 2 ? *upper : (*std::max_element(sorted, upper) + *upper) / 2;
  }

  const size_t lags;
  double *variance, *pairs;

 private:
  const size_t steps_;
  const ScratchArray<double> memory_;
  double *freedom_, *x_, *seen_;
};

size_t deepest_dip(const LagVariances& found, size_t steps) {
  struct Dip {
    size_t lag;
    double ratio;
  };
  const ScratchArray<Dip> dips(found.lags);
  const double* variance = found.variance;
  Dip* end = dips.data();
  double total = variance[0], least = std::numeric_limits<double>::infinity();
  for (size_t i = 1; i + 1 < found.lags; ++i) {
    const size_t lag = i + 1;
    total += variance[i];
    if (variance[i] >= variance[i - 1] || variance[i] > variance[i + 1]) continue;
    const double usual = total / double(lag), ratio = variance[i] / usual;
    const double error = std::sqrt(std::max(std::sqrt(usual / variance[0]), 1.0) / found.pairs[i]);
    const bool deep = ratio < std::clamp(1 - kChance * error, kClear, kShallowest);
    const bool near = variance[i] < 1.5 * variance[0] || ratio < kClear;
    if (deep && found.pairs[i] > 3 && (near || 2 * kFewCycles * lag <= steps)) {
      *end++ = {lag, ratio};
      least = std::min(least, ratio * (1 + kChance * error));
    }
  }
  if (end == dips.data()) return 1;
  const Dip best =
      *std::find_if(dips.data(), end, [&](Dip dip) { return dip.ratio <= least + 1e-4; });
  const auto divides = [&](Dip dip) {
    return best.lag % dip.lag == 0 && dip.ratio <= best.ratio + kNearBest;
  };
  return std::find_if(dips.data(), end, divides)->lag;
}

size_t found_season(const Padded& values, size_t item, size_t length) {
  const size_t steps = std::min(length, kTailSteps);
  const size_t channels = std::min(values.columns, kSampledChannels);
  if (steps < 4 || !channels) return 1;
  const ScratchArray<double> tail(steps);
  LagVariances levels(steps), changes(steps - 1);
  for (size_t channel = 0; channel < channels; ++channel) {
    values.newest(item, channel, steps, tail.data());
    levels.add(tail.data());
    for (size_t t = 0; t + 1 < steps; ++t) tail[t] = tail[t + 1] - tail[t];
    changes.add(tail.data());
  }
  levels.finish(channels, 1);
  changes.finish(channels, 1 / 1.5);
  const double largest = *std::max_element(levels.variance, levels.variance + levels.lags);
  if (largest < 10 * kRounding) return 1;  // a straight line
  changes.variance[0] = std::min(changes.variance[0], changes.median());
  const size_t of_levels = deepest_dip(levels, steps), of_changes = deepest_dip(changes, steps);
  const bool multiple = of_changes > 1 && of_levels % of_changes == 0;
  return multiple || of_levels == 1 ? of_changes : of_levels;
}

}  // namespace

size_t item_season(const Padded& values, size_t item, size_t context, size_t calendar_season) {
  const size_t length = std::min(size_t(values.lengths[item]), context);
  const size_t found = found_season(values, item, length);
  const bool few_cycles = calendar_season < length && length < kFewCycles * calendar_season;
  return found == 1 && few_cycles ? calendar_season : found;
}

}  // namespace seqserve::forecast
