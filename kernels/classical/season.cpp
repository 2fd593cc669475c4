// ChooseSeasonV1. Its twin, with the reasons for the constants, is graph/classical.py.
#include "classical/season.h"

#include "classical/window.h"
#include "ort/operators.h"

namespace seqserve::classical {
namespace {

constexpr double kOutlier = 4, kLeastUnexplained = 1e-3, kPhaseCost = 2;
constexpr double kCommonCost = 3, kRareCost = 12, kClearRatio = 1.2, kClearMargin = 10;

// Writes each step's distance from a fast moving average: centred, with outliers pulled in.
// Returns the sum of their squares.
double measure_surprises(const Window& window, double* z) {
  const size_t oldest = window.size - 1;  // it has no distance
  std::fill_n(z, 2 * window.size + 8, 0);
  double level = window.x[oldest];
  for (size_t age = oldest; age--;) {
    if (!window.known[age]) continue;
    z[age] = window.x[age] - level;
    level = level / 2 + window.x[age] / 2;
  }
  const auto change = [&](const auto& into, const auto& measure) {
    Quad sum = {};
    for (size_t age = 0; age < oldest; age += 4) {
      const Quad used = where(places_from(age) < double(oldest), load(window.known + age));
      const Quad changed = into(load(z + age)) * used;
      store(z + age, changed), sum += measure(changed);
    }
    return total(sum);
  };
  const auto same = [](Quad x) { return x; };
  const double steps = window.count - 1, first_mean = ratio(change(same, same), steps);
  const double size = change([&](Quad x) { return x - first_mean; }, [](Quad x) { return abs(x); });
  const double limit = kOutlier * ratio(size, steps);
  const double mean = ratio(change([&](Quad x) { return clamp(x, -limit, limit); }, same), steps);
  return change([&](Quad x) { return x - mean; }, [](Quad x) { return x * x; });
}

// The sum of squares that a mean for each phase explains. Zeros follow z's `size` steps.
double sum_explained_squares(const double* z, uint32_t size, uint32_t season) {
  const double cycles = size / season, longer_phases = size % season;
  Quad all = {}, longer = {};
  for (size_t phase = 0; phase < season; phase += 8) {
    Quad sums[2] = {};
    for (size_t start = 0; start < size; start += season) {
      sums[0] += load(z + start + phase), sums[1] += load(z + start + phase + 4);
    }
    for (size_t half = 0; half < 2; ++half) {
      const Quad phases = places_from(phase + 4 * half), squares = sums[half] * sums[half];
      all += where(phases < double(season), squares);
      longer += where(phases < longer_phases, squares);
    }
  }
  return total(all * (cycles + 1) - longer) / (cycles * (cycles + 1));
}

// `z` is working memory, of twice the window's size.
SEQSERVE_WIDE int32_t choose_season(const Window& window, int32_t calendar, double* z) {
  if (!window.size) return 1;
  const double scale = 1 / (measure_surprises(window, z) + 1e-12);
  size_t best = 1;
  double best_gain = 0, calendar_gain = 0;
  for (size_t season = 2; season <= kLongestSeason && 2 * season <= window.count; ++season) {
    const double share = sum_explained_squares(z, window.size, season) * scale - kLeastUnexplained;
    const double freedom = window.count - 1 - season / 2.0, cost = kPhaseCost * (season - 1);
    const bool common = season == 4 || season == 7 || season == 12 || season == 24 || season == 52;
    const double prior = common ? kCommonCost : kRareCost;
    // -log(1 - share) is at most share / (1 - share), which rules most lengths out.
    const bool may_win = freedom * share > (best_gain + cost + prior) * (1 - share);
    if (!may_win && season != size_t(calendar)) continue;
    const double gain = -freedom * std::log(1 - share) - cost;
    if (season == size_t(calendar)) calendar_gain = std::max(gain, 0.0);
    if (gain - prior > best_gain) best_gain = gain - prior, best = season;
  }
  if (calendar < 1 || best_gain > kClearRatio * calendar_gain + kClearMargin) return best;
  return size_t(calendar) <= window.size ? calendar : 1;
}

}  // namespace

int32_t find_season(const double* values, size_t steps, size_t stride, int32_t calendar) {
  Window window(steps);
  window.read(values, steps, stride);
  return choose_season(window, calendar, Arrays(1, 2 * steps)[0]);
}

}  // namespace seqserve::classical

namespace seqserve::ort {
namespace {

using namespace classical;

SEQSERVE_WIDE void choose_rows(const Channels& in, size_t first, size_t count,
                               const int32_t* calendar, size_t stride, int32_t* seasons) {
  Window window(in.most_steps());
  const Arrays spare(1, 2 * in.most_steps());
  for (size_t row = first; row < first + count; ++row) {
    in.read(row / in.channels, row % in.channels, window);
    seasons[row] = choose_season(window, calendar[row / in.channels * stride], spare[0]);
  }
}

Kernel choose_seasons(const Node& node) {
  return [steps = node.count("window")](const Call& call) {
    const Channels in(call, steps);
    const Tensor calendar = call.input("calendar_season").expect({kFree});
    const size_t stride = broadcast_stride(calendar, 0, in.items);
    int32_t* seasons = call.output<int32_t>(0, {in.items, in.channels});
    in.each_piece([&](size_t first, size_t count) {
      choose_rows(in, first, count, calendar.as<int32_t>(), stride, seasons);
    });
  };
}

const Register registered({{"ChooseSeasonV1",
                            {{"values", kDouble}, {"lengths", kInt32}, {"calendar_season", kInt32}},
                            choose_seasons,
                            {kInt32}}});

}  // namespace
}  // namespace seqserve::ort
