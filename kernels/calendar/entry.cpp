// Takes the calendar's effects out of histories, and gives those of the coming steps.
// `forecaster/calendar.py` calls it outside any graph. Each channel of each window is on its own.
#include <cstring>

#include "calendar/effects.h"
#include "forecast/seasons.h"

#define SEQSERVE_EXPORT extern "C" __attribute__((visibility("default")))

namespace seqserve::calendar {
namespace {

using Doubles = std::vector<double>;

constexpr int64_t kMicrosInDay = 86'400'000'000;
constexpr double kLargest = 1e100;    // a value beyond it counts as missing
constexpr double kLeastShare = 0.01;  // of the mean: a smaller value counts as this, as a logarithm
constexpr double kIdleShare = 0.03;   // of the mean: a weekday with less has no effects
constexpr double kMostZeros = 0.15;   // with more, effects are no factors
constexpr double kShut = -1.5;        // a log factor below which a step shows nothing of the level

// An array of NumPy's, which need not be contiguous.
struct Column {
  const char* start;
  int64_t stride;

  template <class T = double>
  T read(int64_t row) const {
    T cell;
    std::memcpy(&cell, start + row * stride, sizeof cell);
    return cell;
  }
};

// `learn_effects` fills these two in this order.
struct Settings {
  int64_t windows, horizon, channels, channel_stride, covariates, codes;
  int64_t step;        // 1 or 7 days
  int64_t days;        // the most that are learned from
  int64_t least_rows;  // with a value, for a day to count
  int64_t only_holidays, first_holiday, holiday_days, holiday_keys[3];
};

struct Window {
  int64_t first, start, origin;  // rows: of its series, and its own
  int64_t cut;                   // the last day to learn from
  int64_t country;               // its row in the table of holidays, or -1
  int64_t able;                  // 0 leaves it as it is
};

// One channel of a series up to a cut, as days or weeks, with what it shows of the calendar.
class History {
 public:
  Effects effects;
  bool factors = false;  // the effects are logarithms

  History(const Settings& settings, Column times, const Column* covariates, const float* codes)
      : settings_(settings), times_(times), covariates_(covariates), codes_(codes) {}

  int64_t find_day(int64_t row) const {
    return divide_down(times_.read<int64_t>(row), kMicrosInDay);
  }

  void learn(const Window& window, Column values, Holidays holidays) {
    effects.clear();
    const int step = settings_.step;
    start_ = find_row(window, window.cut - settings_.days);
    stop_ = find_row(window, window.cut);
    if (start_ >= stop_) return;
    const int64_t age = std::clamp<int64_t>(window.cut - find_day(start_), 0, settings_.days - 1);
    steps_ = age / step + 1;
    first_ = window.cut - (steps_ - 1) * step;
    average_days(values, true, days_);
    // The steps before a launch are left out.
    const auto sells = [](double x) { return std::abs(x) > 0; };
    launch_ = std::find_if(days_.begin(), days_.end(), sells) - days_.begin();
    count_ = steps_ - launch_;
    if (count_ < 14) return;
    double* x = &days_[launch_];
    rescale(x);
    for (int64_t each = 0; each < settings_.covariates; ++each) discount(x, covariates_[each]);
    const double seen = sum_steps(count_, [=](int i) { return count_seen(x[i]); });
    unit_ = sum_steps(count_, [=](int i) { return or_zero(std::abs(x[i])); }) / seen;
    if (!(unit_ > 1e-12 * (factors ? 1 : std::abs(usual_)) + 1e-300)) return;
    scaled_.resize(count_);
    const double scale = 1 / unit_;
    for (int i = 0; i < count_; ++i) scaled_[i] = x[i] * scale;
    effects.learn(scaled_, first_ + launch_ * step, {step, holidays}, settings_.only_holidays);
  }

  Effect find_effect(int64_t day) const {
    if (idle_[wrap(day - first_ - launch_, 7)]) return {};
    const Effect found = effects.find_effect(day);
    return {found.calendar * unit_, found.holidays * unit_};
  }

  // Takes the effects out of the values of the rows [start, stop), which lie `stride` apart.
  void remove_effects(int64_t start, int64_t stop, double* values, int64_t stride) const {
    bool negative = false, any = false;
    for (int64_t i = 0; i < stop - start; ++i) negative |= values[i * stride] < 0;
    for (int64_t i = 0; i < stop - start; ++i) {
      double& x = values[i * stride];
      const Effect found = find_effect(find_day(start + i));
      const double effect = found.calendar + found.holidays;
      if (!factors) {
        x -= effect;
      } else if (effect != 0) {
        // An effect that failed to come must not leave a value unlike any that was seen.
        x = effect < kShut ? kMissing : std::min(x * std::exp(-effect), std::max(x, highest_));
      }
      if (x < 0 && !negative) x = 0;
      any |= x == x;
    }
    for (int64_t i = 0; i < stop - start && !any; ++i) values[i * stride] = usual_;
  }

 private:
  // Finds the series' first row after a day, or else the origin.
  int64_t find_row(const Window& window, int64_t day) const {
    int64_t low = window.first, high = window.origin;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      find_day(middle) > day ? high = middle : low = middle + 1;
    }
    return low;
  }

  bool is_code(double x) const { return std::count(codes_, codes_ + settings_.codes, float(x)); }

  // Averages the values of each day that has most of its rows. A week has one row.
  void average_days(Column column, bool coded, Doubles& days) {
    const auto clean = [&](double x) -> double {
      if (x > -99 && x <= kLargest) return x;
      return !(std::abs(x) <= kLargest) || (coded && x > -1e30 && is_code(x)) ? kMissing : x;
    };
    const int64_t step = settings_.step, rows = stop_ - start_;
    if (settings_.least_rows == 1 && rows == steps_ &&
        times_.read<int64_t>(stop_ - 1) - times_.read<int64_t>(start_) ==
            (rows - 1) * step * kMicrosInDay) {
      days.resize(steps_);
      for (int i = 0; i < steps_; ++i) days[i] = column.read(start_ + i);
      const auto is_odd = [&](int i) { return days[i] <= -99 || days[i] > kLargest ? 1.0 : 0.0; };
      if (sum_steps(steps_, is_odd)) std::transform(days.begin(), days.end(), days.begin(), clean);
      return;
    }
    days.assign(steps_, 0);
    rows_.assign(steps_, 0);
    for (int64_t row = start_; row < stop_; ++row) {
      const int64_t day = find_day(row) - first_;
      const uint64_t place = step == 1 ? day : divide_down(day, 7);
      if (const double x = clean(column.read(row)); x == x && place < days.size())
        days[place] += x, ++rows_[place];
    }
    for (int i = 0; i < steps_; ++i)
      days[i] = rows_[i] < settings_.least_rows ? kMissing : days[i] / rows_[i];
  }

  // Takes logarithms where effects can be factors, and removes the weekly pattern.
  SEQSERVE_WIDE void rescale(double* x) {
    const int period = 7 / settings_.step;
    const auto add_up = [&](auto term) { return sum_weekdays(count_, period, term); };
    auto counts = add_up([=](int i) { return count_seen(x[i]); });
    auto sums = add_up([=](int i) { return or_zero(x[i]); });
    auto zeros = add_up([=](int i) { return x[i] == 0 ? 1.0 : 0.0; });
    const auto average = [&](const auto& lanes) {
      return std::accumulate(lanes.begin(), lanes.begin() + period, 0.0) /
             std::max(std::accumulate(counts.begin(), counts.begin() + period, 0.0), 1.0);
    };
    const bool positive = sum_steps(count_, [=](int i) { return x[i] < 0 ? 1.0 : 0.0; }) == 0;
    std::array<double, kLanes> highest{}, shifts;
    visit_steps(count_, [&](int i, int lane) { highest[lane] = std::max(highest[lane], x[i]); });
    highest_ = *std::max_element(highest.begin(), highest.end());
    const double busy = positive && average(zeros) < 0.5 ? kIdleShare * average(sums) : -kInfinity;
    for (int lane = 0; lane < kLanes; ++lane) {
      idle_[lane] = sums[lane] / std::max(counts[lane], 1.0) < busy;
      if (idle_[lane]) counts[lane] = sums[lane] = zeros[lane] = 0;
    }
    usual_ = average(sums);
    factors = positive && average(zeros) < kMostZeros && usual_ > 1e-300;
    if (factors) {
      const double scale = 1 / usual_;
      for (int i = 0; i < count_; ++i) x[i] = take_logarithm(std::max(x[i] * scale, kLeastShare));
      sums = add_up([=](int i) { return or_zero(x[i]); });
    }
    for (int lane = 0; lane < kLanes; ++lane)
      shifts[lane] = counts[lane] ? sums[lane] / counts[lane] : kMissing;
    visit_steps(count_, [=](int i, int lane) { x[i] -= shifts[lane]; });
  }

  // Leaves to the model what a covariate explains of the changes from week to week.
  void discount(double* x, Column covariate) {
    average_days(covariate, false, other_days_);
    const double* other = &other_days_[launch_];
    const int lag = 7 / settings_.step;
    const auto own = [=](int i) { return x[i + lag] - x[i]; };
    const auto its = [=](int i) { return other[i + lag] - other[i]; };
    const double both = sum_steps(count_ - lag, [=](int i) { return or_zero(own(i) * its(i)); });
    const double alone =
        sum_steps(count_ - lag, [=](int i) { return or_zero(its(i) * its(i) + 0 * own(i)); });
    if (alone < 1e-300) return;
    const double mean = sum_steps(count_, [=](int i) { return or_zero(other[i]); }) /
                        sum_steps(count_, [=](int i) { return count_seen(other[i]); });
    const double slope = both / alone;
    for (int i = 0; i < count_; ++i) x[i] -= slope * or_zero(other[i] - mean);
  }

  const Settings settings_;
  const Column times_;
  const Column* const covariates_;
  const float* const codes_;

  int64_t start_, stop_;        // the rows that are learned from
  int64_t first_;               // the day of the first step
  int steps_, launch_, count_;  // all steps, those before the launch, and the rest
  double usual_, highest_, unit_;
  std::array<bool, kLanes> idle_;  // by weekday, from that of the launch
  Doubles days_, other_days_;
  std::vector<int> rows_;
  Floats scaled_;
};

}  // namespace

// `columns` are the times in microseconds, the first channel, and the known covariates. `readable`
// is null or [windows, 2, channels], and `coming` has days since 1970, [windows, horizon].
//
// `plain` gets the windows' rows end to end, without their effects. `ahead`, [2, windows, horizon,
// channels], gets the calendar's and the holidays' effects, and `facts`, [3, windows, channels],
// whether they are factors, `dated` and `yearly`. Those two must start as zeros.
SEQSERVE_EXPORT void seqserve_learn_calendar(const Settings* settings, const Window* windows,
                                             const Column* columns, const int64_t* readable,
                                             const int64_t* coming, const Key* holidays,
                                             const float* codes, double* plain, double* ahead,
                                             uint8_t* facts) {
  const int64_t count = settings->windows, horizon = settings->horizon;
  const int64_t channels = settings->channels, days = settings->holiday_days;
  History history(*settings, columns[0], columns + 2, codes);
  for (int64_t channel = 0; channel < channels; ++channel) {
    const Column values = {columns[1].start + channel * settings->channel_stride,
                           columns[1].stride};
    const Window* learned = nullptr;
    for (int64_t i = 0, written = 0; i < count; ++i) {
      const Window& window = windows[i];
      double* own = plain + written * channels + channel;
      for (int64_t row = window.start; row < window.origin; ++row)
        own[(row - window.start) * channels] = values.read(row);
      written += window.origin - window.start;
      if (!window.able) continue;
      // The origins of a backtest share what was learned up to one cut.
      if (!learned || learned->first != window.first || learned->cut != window.cut) {
        const Key* keys = window.country < 0 ? nullptr : holidays + window.country * 3 * days;
        history.learn(window, values,
                      {keys, settings->first_holiday, days, settings->holiday_keys});
        learned = &window;
      }
      if (!history.effects.any()) continue;

      const auto find_edge = [&](int side, int64_t otherwise) {
        const int64_t row = readable ? readable[(2 * i + side) * channels + channel] : otherwise;
        return std::clamp(row, window.start, window.origin);
      };
      const int64_t start = find_edge(0, window.start), stop = find_edge(1, window.origin);
      history.remove_effects(start, stop, own + (start - window.start) * channels, channels);
      for (int64_t step = i * horizon; step < (i + 1) * horizon; ++step) {
        const Effect found = history.find_effect(coming[step]);
        ahead[step * channels + channel] = found.calendar;
        ahead[(count * horizon + step) * channels + channel] = found.holidays;
      }
      const bool known[] = {history.factors, history.effects.dated, history.effects.yearly};
      for (int fact = 0; fact < 3; ++fact)
        facts[(fact * count + i) * channels + channel] = known[fact];
    }
  }
}

// Finds the cycle, or 1, of each series with no dates, for `explain` to tell it from the level.
// `sizes` counts the series and the channels.
SEQSERVE_EXPORT void seqserve_find_seasons(const int64_t* sizes, const int64_t* offsets,
                                           const double* values, int64_t* seasons) {
  const size_t channels = sizes[1];
  for (int64_t i = 0; i < sizes[0]; ++i) {
    const size_t steps = offsets[i + 1] - offsets[i];
    seasons[i] = forecast::vote_on_season(values + offsets[i] * channels, steps, channels, nullptr);
  }
}

}  // namespace seqserve::calendar
