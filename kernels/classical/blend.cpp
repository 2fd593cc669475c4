// BlendV1. Its twin, with the shapes and reasons, is graph/blend.py.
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

template <class Number>
Number fourth_power(Number x) {
  return (x * x) * (x * x);
}

struct Levels {
  const double *levels, *scores, *masses;
  size_t count, low, middle, high;
};

// The newest values as a distribution, in which older ones count for less.
class Recent {
  const Arrays memory_;

 public:
  double* const quantiles = memory_[0];
  double mean = 0, prior = 0, least_error = 0;
  double error = 0;  // the mean distance from the median

  explicit Recent(size_t levels) : memory_(1, levels) {}

  void read(const Window& window, const Levels& levels) {
    const double decay = 1 - 1 / std::clamp(window.count / 4, 14.0, 48.0);
    double values[kRecentSteps], weights[kRecentSteps], weight = 1, sum = 0;
    size_t taken = 0;
    for (size_t age = 0; age < window.size && taken < kRecentSteps; ++age) {
      if (!window.known[age]) continue;
      values[taken] = window.x[age], weights[taken++] = weight;
      sum += weight, weight *= decay;
    }
    std::fill(values + taken, values + round_up(taken, kBlock), values[0]);
    std::fill(weights + taken, weights + round_up(taken, kBlock), 0);
    find_quantiles(values, weights, taken, sum, levels);

    const double median = quantiles[levels.middle];
    Quad distances = {}, offsets = {}, zeros = {}, overall = {};
    for (size_t i = 0; i < taken; i += 4) {
      const Quad x = load(values + i), share = load(weights + i) * (1 / sum);
      distances += share * abs(x - median), offsets += share * (x - median),
          zeros += where(x == 0, share);
    }
    for (size_t age = 0; age < window.size; age += 4) {
      overall += load(window.known + age) * abs(load(window.x + age) - median);
    }
    const double lately = total(distances), zero_share = window.low >= 0 ? total(zeros) : 0;
    mean = median + total(offsets);
    error = (lately + total(overall) / window.count) / 2 + kLeastError;
    least_error = fourth_power(zero_share) * error;
    const double skew = total(offsets) / (lately + kLeastError);
    prior = kRecentPrior * std::min(1.0, kRecentFades / window.count) *
            fourth_power((1 + zero_share) * (1 + zero_share) * std::exp(skew));
  }

 private:
  static constexpr size_t kBlock = 16;
  static_assert(kRecentSteps % kBlock == 0);

  // A quantile is the largest value with less than its level's weight below it. Comparing all
  // pairs is quicker than sorting so few, since it has no branch to mispredict.
  void find_quantiles(const double* values, const double* weights, size_t count, double sum,
                      const Levels& levels) const {
    double below[kRecentSteps];
    for (size_t i = 0; i < count; i += kBlock) {
      Quad sums[kBlock / 4] = {};
      for (size_t j = 0; j < count; ++j) {
        for (size_t q = 0; q < kBlock / 4; ++q) {
          sums[q] += where(splat(values[j]) < load(values + i + 4 * q), splat(weights[j]));
        }
      }
      for (size_t q = 0; q < kBlock / 4; ++q) store(below + i + 4 * q, sums[q]);
    }
    for (size_t level = 0; level < levels.count; ++level) {
      const Quad wanted = splat(std::max(levels.levels[level] * sum, 1e-300));
      Quad largest[2] = {splat(-HUGE_VAL), splat(-HUGE_VAL)};
      for (size_t i = 0; i < count; i += 8) {
        for (size_t q = 0; q < 2; ++q) {
          const Mask fits = load(below + i + 4 * q) < wanted;
          largest[q] = max(largest[q], fits ? load(values + i + 4 * q) : splat(-HUGE_VAL));
        }
      }
      quantiles[level] = -least(-max(largest[0], largest[1]));
    }
  }
};

// One channel of a [rows, horizon, channels] block, four steps at a time.
template <class Number>
struct Rows {
  Number* first;
  size_t horizon, channels;

  Quad read(size_t row, size_t h) const {
    return gather(first + (row * horizon + h) * channels, channels, horizon - h);
  }
  void write(size_t row, size_t h, Quad x) const {
    scatter(first + (row * horizon + h) * channels, channels, horizon - h, x);
  }
};

// The members' weights at four steps of the horizon after another.
class Weigher {
 public:
  Quad weights[kMembers];

  Weigher(const Window& window, const Recent& recent, bool seasonal)
      : recent_(recent),
        damped_prior_(kDampedSteps / std::max(window.count, 16.0)),
        network_prior_(window.count / kNetworkSteps * (seasonal ? kSeasonalNetwork : 1)) {}

  void advance(Quad steps, const Quad (&errors)[kMethods], Quad network_error) {
    for (size_t m = 0; m < kRecent; ++m) {
      const Quad error = m < kMethods ? errors[m] : max(network_error, splat(recent_.least_error));
      sums_[m] = add_up(error + kLeastError, sums_[m]);
    }
    const Quad usual = (sums_[0] + sums_[1]) / 2;
    if (steps[0] == 1) recent_weight_ = recent_.prior * fourth_power(usual[0] / recent_.error);
    const Quad priors[] = {kOnes, damped_prior_ / sqrt(steps), splat(kNaivePrior),
                           splat(network_prior_)};
    Quad sum = weights[kRecent] = splat(recent_weight_);
    for (size_t m = 0; m < kRecent; ++m) {
      sum += weights[m] = priors[m] * fourth_power(usual / sums_[m]);
    }
    const Quad scale = (1 - kNetworkShare) / sum;
    for (Quad& weight : weights) weight *= scale;
    weights[kNetwork] += kNetworkShare;
  }

  // Of the network's band, halfway to the best classical method's errors so far.
  Quad stretch() const {
    return sqrt(clamp(min(min(sums_[0], sums_[1]), sums_[2]) / sums_[kNetwork], 1.0 / 3, 3));
  }

 private:
  const Recent& recent_;
  const double damped_prior_, network_prior_;
  double recent_weight_ = 0;
  Quad sums_[kRecent] = {};  // of the errors over the steps so far
};

void blend(const Window& window, size_t season, const Recent& recent, Backtest& backtest,
           const Levels& levels, Rows<const double> network, Rows<double> out, Rows<double> means) {
  Weigher weigher(window, recent, season > 1);
  const double n = window.count, unit = window.unit, optimism = 1 + 4 / std::max(n, 8.0);
  const double error_band = season > 1 ? kSeasonalErrorBand : kErrorBand;
  const double size = std::max(std::abs(window.low), std::abs(window.high));
  const double tiny_band = n < 5 ? (size > 0 ? kTinyBand * size : 1) / (n * n) : 0;
  const double typical = recent.quantiles[levels.middle];

  backtest.run(window, season);
  for (size_t h = 0; h < out.horizon; h += 4) {
    const auto at = [&](const Arrays& found, size_t method) { return load(found[method] + h); };
    const Quad errors[] = {at(backtest.errors, 0), at(backtest.errors, 1), at(backtest.errors, 2)};
    const Quad steps = places_from(h + 1);
    const Quad median = network.read(levels.middle, h);
    const Quad band = network.read(levels.high, h) - network.read(levels.low, h);
    weigher.advance(steps, errors, abs(band) / unit * (1 / kBandToError));
    const Quad* weights = weigher.weights;
    const Quad points[] = {at(backtest.forecasts, 0), at(backtest.forecasts, 1),
                           at(backtest.forecasts, 2), median / unit, splat(typical)};
    Quad point = {}, disagreement = {}, error = {};
    for (size_t m = 0; m < kMembers; ++m) point += weights[m] * points[m];
    for (size_t m = 0; m < kMembers; ++m) disagreement += weights[m] * abs(points[m] - point);
    for (size_t m = 0; m < kMethods; ++m) error += weights[m] * errors[m];

    const Quad of_recent = weights[kRecent];
    const Mask positive = (splat(window.low) > 0) & (point > 0);
    const Quad growth = positive ? clamp(point / recent.mean, 0.5, 3) : kOnes;
    const Quad spread =
        error_band * error * growth * optimism + kDisagreementBand * (1 - of_recent) * disagreement;
    const Quad lean = where(positive, min(kLean * spread / point, splat(kMostLean)));
    const Quad shape = (kOwnBand * weigher.stretch() * weights[kNetwork] +
                        kLentBand * (weights[0] + weights[1] + weights[2])) /
                       unit;
    const Mask sparse = (splat(window.low) >= 0) & (of_recent > kZeroWeight);
    const Quad guess = tiny_band * sqrt(steps);
    Quad mean = {};
    for (size_t level = 0; level < levels.count; ++level) {
      const double score = levels.scores[level], own = recent.quantiles[level];
      const Quad leaning = score * lean;
      Quad value = point + shape * (network.read(level, h) - median) + of_recent * (own - typical) +
                   spread * score * (1 + leaning * (0.5 + leaning * (1.0 / 6)));
      mean += levels.masses[level] * (value + of_recent * (recent.mean - own));
      value = where(~(sparse & ((splat(own) == 0) | (value < 0))), value);
      out.write(level, h, (value + score * guess) * unit);
    }
    means.write(0, h, mean * unit);
  }
}

void pass_through(const Levels& levels, Rows<const double> network, Rows<double> out,
                  Rows<double> means) {
  for (size_t h = 0; h < out.horizon; h += 4) {
    Quad mean = {};
    for (size_t level = 0; level < levels.count; ++level) {
      out.write(level, h, network.read(level, h));
      mean += levels.masses[level] * network.read(level, h);
    }
    means.write(0, h, mean);
  }
}

struct Blender {
  const Channels& in;
  const Seasons& seasons;
  const Levels& levels;
  size_t horizon, targets;
  const uint8_t* alone;
  size_t alone_stride;
  const double* network;
  double *blended, *means;
};

SEQSERVE_WIDE void blend_rows(const Blender& job, size_t first, size_t count) {
  const size_t channels = job.in.channels, horizon = job.horizon;
  const Levels levels = job.levels;
  Window window(job.in.most_steps());
  Backtest backtest(job.in.most_steps(), horizon, job.targets);
  Recent recent(levels.count);
  for (size_t row = first; row < first + count; ++row) {
    const size_t item = row / channels, channel = row % channels;
    const auto rows = [&](auto* data, size_t height) {
      data += item * height * horizon * channels + channel;
      return Rows<std::remove_pointer_t<decltype(data)>>{data, horizon, channels};
    };
    const auto own = rows(job.network, levels.count);
    const auto out = rows(job.blended, levels.count), means = rows(job.means, 1);
    job.in.read(item, channel, window);
    if (window.size && std::isfinite(window.unit) && !job.alone[item * job.alone_stride]) {
      recent.read(window, levels);
      const size_t season = job.seasons.of(item, channel, window);
      blend(window, season, recent, backtest, levels, own, out, means);
    } else {
      pass_through(levels, own, out, means);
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
    const Blender job = {in,       seasons,
                         levels,   horizon,
                         backtest, alone.as<uint8_t>(),
                         stride,   network.as<double>(),
                         blended,  averaged};
    in.each_piece([&](size_t first, size_t rows) { blend_rows(job, first, rows); });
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
