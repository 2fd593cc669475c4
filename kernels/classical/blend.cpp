// BlendV1. Its twin, with the shapes and reasons, is graph/classical/blend.py.
#include <array>

#include "classical/methods.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

constexpr size_t kNetwork = 3, kRecent = 4, kMembers = 5;
constexpr size_t kRecentSteps = 96;
constexpr double kLeastError = 1e-5, kBandToError = 3.2, kNetworkShare = 0.15, kZeroWeight = 0.3;
constexpr double kOwnBand = 0.85, kLentBand = 0.45, kErrorBand = 0.45, kTinyBand = 0.2;

// The newest values as a distribution, in which older ones count for less.
struct Recent {
  Doubles quantiles;
  double zeros = 0, error = 0;  // the share of zeros; the mean distance from the median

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
    double lately = 0, overall = 0;
    for (const auto& [value, share] : sample) {
      lately += share * std::abs(value - quantiles[middle]);
      if (value == 0 && window.low >= 0) zeros += share / total;
    }
    for (size_t t = 0; t < window.size(); ++t) {
      overall += window.known[t] * std::abs(window.x[t] - quantiles[middle]);
    }
    error = (lately / total + overall / window.count) / 2 + kLeastError;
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
  const double *levels, *scores;
  size_t count, low, middle, high;
};

double cube(double x) { return x * x * x; }

void blend(const Window& window, const Levels& levels, Rows<const double> network,
           Rows<const double> forecasts, Rows<const double> errors, Rows<double> out) {
  const Recent recent(window, levels.levels, levels.count, levels.middle);
  const double n = window.count, unit = window.unit, scale = 1 / unit;
  const double first_error = (errors(0, 0) + errors(1, 0)) * scale / 2 + kLeastError;
  const double recent_weight = 0.15 * std::min(1.0, 100 / n) * cube(cube(1 + recent.zeros)) *
                               cube(first_error / recent.error);
  const std::array<double, 4> priors = {1, 1, 1.0 / 3, n / 200};
  const double error_band = kErrorBand * (1 + 15 / std::max(n, 8.0));
  const double size = std::max(std::abs(window.low), std::abs(window.high));
  const double tiny_band = n < 5 ? (size > 0 ? kTinyBand * size : 1) / (n * n) : 0;

  std::array<double, 4> error_sums{};  // over the steps so far
  for (size_t h = 0; h < out.horizon; ++h) {
    std::array<double, kMembers> points, weights;
    for (size_t m = 0; m < kMethods; ++m) {
      points[m] = forecasts(m, h) * scale;
      error_sums[m] += errors(m, h) * scale + kLeastError;
    }
    points[kNetwork] = network(levels.middle, h) * scale;
    points[kRecent] = recent.quantiles[levels.middle];
    const double band = (network(levels.high, h) - network(levels.low, h)) * scale;
    error_sums[kNetwork] += std::abs(band) / kBandToError + kLeastError;

    const double usual = (error_sums[0] + error_sums[1]) / 2;
    double total = weights[kRecent] = recent_weight;
    for (size_t m = 0; m < 4; ++m) total += weights[m] = priors[m] * cube(usual / error_sums[m]);
    for (double& weight : weights) weight *= (1 - kNetworkShare) / total;
    weights[kNetwork] += kNetworkShare;

    double point = 0, disagreement = 0, error = 0;
    for (size_t m = 0; m < kMembers; ++m) point += weights[m] * points[m];
    for (size_t m = 0; m < kMembers; ++m) disagreement += weights[m] * std::abs(points[m] - point);
    for (size_t m = 0; m < kMethods; ++m) error += weights[m] * errors(m, h) * scale;
    const double spread = error_band * error + (1 - weights[kRecent]) * disagreement;
    const double shape =
        kOwnBand * weights[kNetwork] + kLentBand * (weights[0] + weights[1] + weights[2]);
    const bool sparse = window.low >= 0 && weights[kRecent] > kZeroWeight;
    const double guess = tiny_band * std::sqrt(h + 1.0);
    for (size_t level = 0; level < levels.count; ++level) {
      double value = point + shape * (network(level, h) * scale - points[kNetwork]) +
                     weights[kRecent] * (recent.quantiles[level] - points[kRecent]) +
                     levels.scores[level] * spread;
      if (sparse) value = recent.quantiles[level] == 0 ? 0 : std::max(value, 0.0);
      out(level, h) = (value + levels.scores[level] * guess) * unit;
    }
  }
}

Kernel blend_quantiles(const Node& node) {
  const size_t steps = node.count("window"), low = node.count("low", 0);
  return [=, middle = node.count("middle", 0), high = node.count("high", 0)](const Call& call) {
    const Channels in(call, steps);
    const Tensor network = call.input("quantiles").expect({in.items, kFree, kFree, in.channels});
    const size_t count = network.sizes[1], horizon = network.sizes[2];
    if (std::max({low, middle, high}) >= count) fail("low, middle and high must index the levels");
    const auto classical = [&](const char* name) {
      return call.input(name).expect({in.items, kMethods, horizon, in.channels}).as<double>();
    };
    const double *forecasts = classical("forecasts"), *errors = classical("errors");
    const double* table = call.input("levels").expect({2, count}).as<double>();
    const Levels levels{table, table + count, count, low, middle, high};
    const Tensor allowed = call.input("allow_negative").expect({kFree});
    const size_t stride = broadcast_stride(allowed, 0, in.items);
    double* blended = call.output<double>(0, {in.items, count, horizon, in.channels});
    if (!horizon) return;

    in.each([&](size_t item, size_t channel, const Window& window) {
      const auto rows = [&](auto* data, size_t height) {
        data += item * height * horizon * in.channels + channel;
        return Rows<std::remove_pointer_t<decltype(data)>>{data, horizon, in.channels};
      };
      const auto own = rows(network.as<double>(), count);
      const auto out = rows(blended, count);
      const bool blends = window.size() && std::isfinite(window.unit);
      if (blends)
        blend(window, levels, own, rows(forecasts, kMethods), rows(errors, kMethods), out);
      const bool floored =
          !allowed.as<uint8_t>()[item * stride] && !in.ever_negative(item, channel);
      for (size_t level = 0; level < count; ++level) {
        for (size_t h = 0; h < horizon; ++h) {
          if (!blends) out(level, h) = own(level, h);
          if (floored && out(level, h) < 0) out(level, h) = 0;
        }
      }
    });
  };
}

const Register registered({{"BlendV1",
                            {{"values", kDouble},
                             {"lengths", kInt32},
                             {"quantiles", kDouble},
                             {"forecasts", kDouble},
                             {"errors", kDouble},
                             {"levels", kDouble},
                             {"allow_negative", kBool}},
                            blend_quantiles,
                            {kDouble}}});

}  // namespace
}  // namespace seqserve::ort
