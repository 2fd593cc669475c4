#include "forecast/seasons.h"

namespace seqserve::forecast {
namespace {

constexpr size_t kTailSteps = 2048, kSampledChannels = 200, kFewCycles = 5;
constexpr double kChance = 3.5, kClear = 0.02, kShallowest = 0.9, kNearBest = 0.15;
constexpr double kRounding = 1e-9;

// For the lags 1, 2, ...: the variance of x[t] - x[t - lag], pooled over channels.
class LagVariances {
 public:
  LagVariances(const Primitives& isa, size_t steps)
      : lags(2 * steps / 3 + 1),
        isa_(isa),
        steps_(steps),
        stride_(steps + kLagBlock + 1),
        memory_(kArrays * stride_) {
    std::fill_n(memory_.data(), kArrays * stride_, 0.0);
    variance = array(kVariance), pairs = array(kPairs);
  }

  void add(const double* values) {
    const bool whole = standardize(values, steps_, array(kValues), array(kSeen)).seen == steps_;
    whole ? sum_whole() : sum_with_holes();
    const double* products = correlation(kValues, kValues);
    for (size_t i = 0; i < lags; ++i) {
      const double count = std::max(array(kCount)[i], 1.0), total = array(kTotal)[i];
      variance[i] += array(kPower)[i] - 2 * products[i] - total * total / count;
      array(kFreedom)[i] += count - 1, pairs[i] += count;
    }
  }

  // `weight` is what one pair counts for.
  void finish(size_t channels, double weight) {
    for (size_t i = 0; i < lags; ++i) {
      variance[i] = std::max(kRounding, variance[i] / std::max(array(kFreedom)[i], 1.0));
      pairs[i] = pairs[i] / double(channels) * std::sqrt(double(channels)) * weight;
    }
  }

  double median() const {
    double *sorted = array(kSpare), *upper = sorted + lags / 2;
    std::nth_element(sorted, upper, std::copy_n(variance, lags, sorted));
    return lags % 2 ? *upper : (*std::max_element(sorted, upper) + *upper) / 2;
  }

  const size_t lags;
  double *variance, *pairs;

 private:
  enum Array {
    kValues,  // by step
    kSeen,
    kSquares,
    kCount,  // by lag, for one channel: its pairs, their changes' sum, and their values' squares
    kTotal,
    kPower,
    kVariance,  // by lag, for all channels
    kPairs,
    kFreedom,
    kSpare,
    kArrays
  };

  double* array(Array which) const { return memory_.data() + which * stride_; }

  // From lag 1 on. It lasts until the next call.
  const double* correlation(Array earlier, Array later) const {
    isa_.correlate(array(earlier), array(later) + 1, steps_ - 1, lags, array(kSpare));
    return array(kSpare);
  }

  // Without holes, each further lag only drops a step at either end.
  void sum_whole() const {
    const double* x = array(kValues);
    double total = 0, power = 2 * sum(steps_, [&](size_t t) { return x[t] * x[t]; });
    for (size_t i = 0; i < lags; ++i) {
      const double oldest = x[i], newest = x[steps_ - 1 - i];
      array(kCount)[i] = double(steps_ - 1 - i);
      array(kTotal)[i] = total += newest - oldest;
      array(kPower)[i] = power -= newest * newest + oldest * oldest;
    }
  }

  void sum_with_holes() const {
    const double* x = array(kValues);
    std::transform(x, x + steps_, array(kSquares), [](double value) { return value * value; });
    std::copy_n(correlation(kSeen, kSeen), lags, array(kCount));
    std::copy_n(correlation(kSeen, kValues), lags, array(kTotal));
    std::copy_n(correlation(kSeen, kSquares), lags, array(kPower));
    const double* earlier = correlation(kValues, kSeen);
    for (size_t i = 0; i < lags; ++i) array(kTotal)[i] -= earlier[i];
    earlier = correlation(kSquares, kSeen);
    for (size_t i = 0; i < lags; ++i) array(kPower)[i] += earlier[i];
  }

  const Primitives& isa_;
  const size_t steps_, stride_;
  const ScratchArray<double> memory_;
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

size_t found_season(const Primitives& isa, const Padded& values, size_t item, size_t length) {
  const size_t steps = std::min(length, kTailSteps);
  const size_t channels = std::min(values.columns, kSampledChannels);
  if (steps < 4 || !channels) return 1;
  const ScratchArray<double> tail(steps);
  LagVariances levels(isa, steps), changes(isa, steps - 1);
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

size_t item_season(const Primitives& isa, const Padded& values, size_t item, size_t context,
                   size_t calendar_season) {
  const size_t length = std::min(size_t(values.lengths[item]), context);
  const size_t found = found_season(isa, values, item, length);
  const bool few_cycles = calendar_season < length && length < kFewCycles * calendar_season;
  return found == 1 && few_cycles ? calendar_season : found;
}

}  // namespace seqserve::forecast
