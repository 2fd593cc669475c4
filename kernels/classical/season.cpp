// ChooseSeasonV1. Its twin, with the reasons for the constants, is graph/classical.py.
#include "classical/season.h"

#include "ort/operators.h"

namespace seqserve::classical {
namespace {

constexpr size_t kLongest = 366;
constexpr double kOutlier = 4, kLeastUnexplained = 1e-3, kPhaseCost = 2;
constexpr double kCommonCost = 3, kRareCost = 12, kClearRatio = 1.2, kClearMargin = 10;

// Each step's distance from a fast moving average: centred, with outliers pulled in.
Doubles surprises(const Window& window) {
  Doubles z(window.size()), used = window.known;
  used[0] = 0;
  double level = window.x[0];
  for (size_t t = 1; t < z.size(); ++t) {
    z[t] = (window.x[t] - level) * used[t];
    level += z[t] / 2;
  }
  const auto centre = [&] {
    double sum = 0;
    for (const double each : z) sum += each;
    const double mean = ratio(sum, window.count - 1);
    for (size_t t = 0; t < z.size(); ++t) z[t] -= mean * used[t];
  };
  centre();
  double size = 0;
  for (const double each : z) size += std::abs(each);
  const double limit = kOutlier * ratio(size, window.count - 1);
  for (double& each : z) each = std::max(-limit, std::min(each, limit));
  centre();
  return z;
}

// In several chains, since one would wait for each addition.
double sum_of_squares(const double* x, size_t count) {
  constexpr size_t kChains = 8;
  double chains[kChains] = {}, sum = 0;
  size_t at = 0;
  for (; at + kChains <= count; at += kChains) {
    for (size_t i = 0; i < kChains; ++i) chains[i] += x[at + i] * x[at + i];
  }
  for (; at < count; ++at) sum += x[at] * x[at];
  for (const double each : chains) sum += each;
  return sum;
}

// The sum of squares that a mean for each phase explains. `sums` is scratch.
double explained(const Doubles& z, size_t season, Doubles& sums) {
  sums.assign(z.begin(), z.begin() + season);
  for (size_t start = season; start < z.size(); start += season) {
    const size_t count = std::min(season, z.size() - start);
    for (size_t phase = 0; phase < count; ++phase) sums[phase] += z[start + phase];
  }
  const size_t cycles = z.size() / season, longer_phases = z.size() % season;
  const double longer = sum_of_squares(sums.data(), longer_phases);
  const double shorter = sum_of_squares(sums.data() + longer_phases, season - longer_phases);
  return longer / (cycles + 1) + shorter / cycles;
}

}  // namespace

int32_t season_of(const Window& window, int32_t calendar) {
  if (!window.size()) return 1;
  const Doubles z = surprises(window);
  double total = 1e-12;
  for (const double each : z) total += each * each;
  Doubles sums;
  size_t best = 1;
  double best_gain = 0, calendar_gain = 0;
  for (size_t season = 2; season <= kLongest && 2 * season <= window.count; ++season) {
    const double unexplained = 1 + kLeastUnexplained - explained(z, season, sums) / total;
    const double fit = (1 + season / 2.0 - window.count) * std::log(unexplained);
    double gain = fit - kPhaseCost * (season - 1);
    if (season == size_t(calendar)) calendar_gain = std::max(gain, 0.0);
    const bool common = season == 4 || season == 7 || season == 12 || season == 24 || season == 52;
    gain -= common ? kCommonCost : kRareCost;
    if (gain > best_gain) best_gain = gain, best = season;
  }
  if (calendar < 1 || best_gain > kClearRatio * calendar_gain + kClearMargin) return best;
  return size_t(calendar) <= window.size() ? calendar : 1;
}

}  // namespace seqserve::classical

namespace seqserve::ort {
namespace {

using namespace classical;

Kernel choose_season(const Node& node) {
  return [steps = node.count("window")](const Call& call) {
    const Channels in(call, steps);
    const Tensor calendar = call.input("calendar_season").expect({kFree});
    const size_t stride = broadcast_stride(calendar, 0, in.items);
    int32_t* seasons = call.output<int32_t>(0, {in.items, in.channels});
    in.each([&](size_t item, size_t channel, const Window& window) {
      seasons[item * in.channels + channel] =
          season_of(window, calendar.as<int32_t>()[item * stride]);
    });
  };
}

const Register registered({{"ChooseSeasonV1",
                            {{"values", kDouble}, {"lengths", kInt32}, {"calendar_season", kInt32}},
                            choose_season,
                            {kInt32}}});

}  // namespace
}  // namespace seqserve::ort
