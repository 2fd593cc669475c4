// BlendV1. Its twin, with the shapes and reasons, is graph/blend.py.
#include <array>

#include "classical/backtest.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

constexpr size_t kNetwork = 3, kRecent = 4, kMembers = 5;
constexpr size_t kRecentSteps = 96;
constexpr double kDampedSteps = 100, kNaivePrior = 0.75, kNetworkSteps = 125;
constexpr double kSeasonalNetwork = 0.3, kRecentPrior = 0.45, kRecentFades = 100;
constexpr double kLeastError = 1e-5, kBandToError = 3.2, kNetworkShare = 0.1, kZeroWeight = 0.3;
constexpr double kOwnBand = 0.75, kLentBand = 0.3, kErrorBand = 1.05, kSeasonalErrorBand = 0.85;
constexpr double kDisagreementBand = 0.7, kLean = 4, kMostLean = 0.8, kTinyBand = 0.2;
using Members = std::array<double, kMembers>;

double fourth_power(double x) { return (x * x) * (x * x); }

// The newest values as a distribution, in which older ones count for less.
struct Recent {
  Doubles quantiles;
  double mean = 0, prior = 0, least_error = 0;
  double error = 0;  // the mean distance from the median

  Recent(const Window& window, const double* levels, size_t count, size_t middle)
      : quantiles(count) {
    const double decay = 1 - 1 / std::clamp(window.count / 4, 14.0, 48.0);
    std::vector<std::pair<double, double>> sample;  // values and their weights
    sample.reserve(kRecentSteps);
    double weight = 1, total = 0;
    for (size_t t = window.size(); t-- && sample.size() < kRecentSteps;) {
      if (!window.known[t]) continue;
      sample.emplace_back(window.x[t], weight);
      total += weight, weight *= decay;
    }
    std::sort(sample.begin(), sample.end());
    size_t taken = 0;
    double below = sample[0].second;
    for (size_t level = 0; level < count; ++level) {
      while (below < levels[level] * total && taken + 1 < sample.size()) {
        below += sample[++taken].second;
      }
      quantiles[level] = sample[taken].first;
    }
    double lately = 0, overall = 0, zeros = 0;
    for (const auto& [value, share] : sample) {
      lately += share / total * std::abs(value - quantiles[middle]);
      mean += share / total * value;
      if (value == 0 && window.low >= 0) zeros += share / total;
    }
    for (size_t t = 0; t < window.size(); ++t) {
      overall += window.known[t] * std::abs(window.x[t] - quantiles[middle]);
    }
    error = (lately + overall / window.count) / 2 + kLeastError;
    least_error = fourth_power(zeros) * error;
    const double skew = (mean - quantiles[middle]) / (lately + kLeastError);
    prior = kRecentPrior * std::min(1.0, kRecentFades / window.count) *
            fourth_power((1 + zeros) * (1 + zeros) * std::exp(skew));
  }
};

// One channel of a [rows, horizon, channels] block.
template <class Number>
struct Rows {
  Number* first;
  size_t horizon, channels;
  Number& operator()(size_t row, size_t h) const { return first[(row * horizon + h) * channels]; }
};

struct Levels {
  const double *levels, *scores, *masses;
  size_t count, low, middle, high;
};

// The members' weights at one step of the horizon after another.
class Weigher {
 public:
  Weigher(const Window& window, const Recent& recent, bool seasonal)
      : recent_(recent),
        damped_prior_(kDampedSteps / std::max(window.count, 16.0)),
        network_prior_(window.count / kNetworkSteps * (seasonal ? kSeasonalNetwork : 1)) {}

  Members next(const Triple& errors, double network_error) {
    for (size_t m = 0; m < kMethods; ++m) sums_[m] += errors[m] + kLeastError;
    sums_[kNetwork] += std::max(network_error, recent_.least_error) + kLeastError;
    const double usual = (sums_[0] + sums_[1]) / 2;
    if (++steps_ == 1) recent_weight_ = recent_.prior * fourth_power(usual / recent_.error);
    Members weights = {1, damped_prior_ / std::sqrt(steps_), kNaivePrior, network_prior_,
                       recent_weight_};
    double total = recent_weight_;
    for (size_t m = 0; m < kRecent; ++m) total += weights[m] *= fourth_power(usual / sums_[m]);
    for (double& weight : weights) weight *= (1 - kNetworkShare) / total;
    weights[kNetwork] += kNetworkShare;
    return weights;
  }

  // Of the network's band, halfway to the best classical method's errors so far.
  double stretch() const {
    const double best = *std::min_element(&sums_[0], &sums_[kMethods]);
    return std::sqrt(std::clamp(best / sums_[kNetwork], 1.0 / 3, 3.0));
  }

 private:
  const Recent& recent_;
  const double damped_prior_, network_prior_;
  double steps_ = 0, recent_weight_ = 0;
  Members sums_{};  // of the errors over the steps so far
};

void blend(const Window& window, size_t season, size_t backtest, const Levels& levels,
           Rows<const double> network, Rows<double> out, Rows<double> means) {
  const Recent recent(window, levels.levels, levels.count, levels.middle);
  Weigher weigher(window, recent, season > 1);
  const double n = window.count, unit = window.unit;
  const double optimism = 1 + 4 / std::max(n, 8.0);
  const double error_band = season > 1 ? kSeasonalErrorBand : kErrorBand;
  const double size = std::max(std::abs(window.low), std::abs(window.high));
  const double tiny_band = n < 5 ? (size > 0 ? kTinyBand * size : 1) / (n * n) : 0;

  const auto step = [&](size_t h, const Triple& forecasts, const Triple& errors) {
    const double median = network(levels.middle, h) / unit;
    const double band = network(levels.high, h) / unit - network(levels.low, h) / unit;
    const Members weights = weigher.next(errors, std::abs(band) / kBandToError);
    const Members points = {forecasts[0], forecasts[1], forecasts[2], median,
                            recent.quantiles[levels.middle]};
    double point = 0, disagreement = 0, error = 0;
    for (size_t m = 0; m < kMembers; ++m) point += weights[m] * points[m];
    for (size_t m = 0; m < kMembers; ++m) disagreement += weights[m] * std::abs(points[m] - point);
    for (size_t m = 0; m < kMethods; ++m) error += weights[m] * errors[m];

    const bool positive = window.low > 0 && point > 0;
    const double growth = positive ? std::clamp(point / recent.mean, 0.5, 3.0) : 1;
    const double spread = error_band * error * growth * optimism +
                          kDisagreementBand * (1 - weights[kRecent]) * disagreement;
    const double lean = positive ? std::min(kLean * spread / point, kMostLean) : 0;
    const double shape = kOwnBand * weigher.stretch() * weights[kNetwork] +
                         kLentBand * (weights[0] + weights[1] + weights[2]);
    const bool sparse = window.low >= 0 && weights[kRecent] > kZeroWeight;
    const double guess = tiny_band * std::sqrt(h + 1.0);
    double mean = 0;
    for (size_t level = 0; level < levels.count; ++level) {
      const double score = levels.scores[level], leaning = score * lean;
      double value = point + shape * (network(level, h) / unit - median) +
                     weights[kRecent] * (recent.quantiles[level] - points[kRecent]) +
                     spread * score * (1 + leaning / 2 * (1 + leaning / 3));
      mean += levels.masses[level] *
              (value + weights[kRecent] * (recent.mean - recent.quantiles[level]));
      if (sparse) value = recent.quantiles[level] == 0 ? 0 : std::max(value, 0.0);
      out(level, h) = (value + score * guess) * unit;
    }
    means(0, h) = mean * unit;
  };
  forecast_and_backtest(window, season, out.horizon, backtest, step);
}

void pass_through(const Levels& levels, Rows<const double> network, Rows<double> out,
                  Rows<double> means) {
  for (size_t h = 0; h < out.horizon; ++h) {
    means(0, h) = 0;
    for (size_t level = 0; level < levels.count; ++level) {
      out(level, h) = network(level, h);
      means(0, h) += levels.masses[level] * network(level, h);
    }
  }
}

Kernel blend_quantiles(const Node& node) {
  const size_t steps = node.count("window"), backtest = node.count("backtest");
  const size_t low = node.count("low", 0), middle = node.count("middle", 0);
  return [=, high = node.count("high", 0)](const Call& call) {
    const Channels in(call, steps);
    const Tensor network = call.input("quantiles").expect({in.items, kFree, kFree, in.channels});
    const size_t count = network.sizes[1], horizon = network.sizes[2];
    if (std::max({low, middle, high}) >= count) fail("low, middle and high must index the levels");
    const Seasons seasons(call, in);
    const double* table = call.input("levels").expect({3, count}).as<double>();
    const Levels levels{table, table + count, table + 2 * count, count, low, middle, high};
    const Tensor alone = call.input("alone").expect({kFree});
    const size_t stride = broadcast_stride(alone, 0, in.items);
    double* blended = call.output<double>(0, {in.items, count, horizon, in.channels});
    double* averaged = call.output<double>(1, {in.items, horizon, in.channels});
    if (!horizon) return;

    in.each([&](size_t item, size_t channel, const Window& window) {
      const auto rows = [&](auto* data, size_t height) {
        data += item * height * horizon * in.channels + channel;
        return Rows<std::remove_pointer_t<decltype(data)>>{data, horizon, in.channels};
      };
      const auto own = rows(network.as<double>(), count);
      const auto out = rows(blended, count), means = rows(averaged, 1);
      if (window.size() && std::isfinite(window.unit) && !alone.as<uint8_t>()[item * stride]) {
        blend(window, seasons.of(item, channel, window), backtest, levels, own, out, means);
      } else {
        pass_through(levels, own, out, means);
      }
    });
  };
}

const Register registered({{"BlendV1",
                            {{"values", kDouble},
                             {"lengths", kInt32},
                             {"quantiles", kDouble},
                             {"seasons", kInt32},
                             {"levels", kDouble},
                             {"alone", kBool}},
                            blend_quantiles,
                            {kDouble, kDouble}}});

}  // namespace
}  // namespace seqserve::ort
