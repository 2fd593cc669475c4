#include "forecast/guides.h"

#include "classical/methods.h"

namespace seqserve::forecast {
namespace {

using Decays = float __attribute__((vector_size(16)));  // one lane for each, and one to spare

constexpr Decays kDecay = {0.5f, 0.85f, 1.f, 1.f};  // of a cycle's weight, for each cycle of age
constexpr float kLeastWeight = 1e-4f;
constexpr size_t kWeek = 7;         // cycles
constexpr float kGuideSize = 2;     // the root mean square that no guide exceeds, except the trends
constexpr size_t kLeastMemory = 8;  // steps, over which recent errors fade
constexpr float kUsualErrors = 2;   // imagined ones, that join the recent errors

// The weighted means of the steps newest, newest - period, ... for each rate of decay.
Decays phase_mean(const float* x, const float* seen, size_t newest, size_t period) {
  Decays weight = {1, 1, 1, 1}, total = {}, count = {};
  for (auto t = ptrdiff_t(newest); t >= 0; t -= ptrdiff_t(period)) {
    total += weight * x[t];
    count += weight * seen[t];
    weight *= kDecay;
    weight = weight > kLeastWeight ? weight : kLeastWeight;
  }
  return total / (count + kTiny);
}

}  // namespace

SeasonalWindow::SeasonalWindow(size_t context, size_t horizon, bool classical)
    : context_(context),
      horizon_(horizon),
      classical_(classical),
      memory_(6 * context + 1 + kGuides * horizon),
      slots_(horizon),
      x_(memory_.data()),
      seen_(x_ + context),
      change_(seen_ + context),
      both_(change_ + context),
      deviation_(both_ + context),
      cycle_(deviation_ + context),
      guides_(cycle_ + context + 1) {}

SEQSERVE_WIDE void SeasonalWindow::read(const double* values, size_t season) {
  const Moments moments = standardize(values, context_, x_, seen_);
  season_ = season, centre_ = moments.centre, spread_ = moments.spread;
  seen_steps_ = float(moments.seen);

  const size_t lag = phases();
  std::fill_n(change_, lag, 0.f);
  std::fill_n(both_, lag, 0.f);
  for (size_t t = lag; t < context_; ++t) both_[t] = seen_[t] * seen_[t - lag];
  for (size_t t = lag; t < context_; ++t) change_[t] = (x_[t] - x_[t - lag]) * both_[t];
  pairs_ = sum(context_, [&](size_t t) { return both_[t]; });
  total_change_ = sum(context_, [&](size_t t) { return change_[t]; });
  total_error_ = sum(context_, [&](size_t t) { return std::abs(change_[t]); });
  // The spread counts as one more error, which keeps the unit of an exact cycle above 0.
  error_ = (total_error_ + 1) / (pairs_ + 1);
  find_cycle();
  if (classical_) classical_guides(values);
}

void SeasonalWindow::find_cycle() {
  const auto newest = [&](ptrdiff_t t, size_t period, float otherwise) {
    while (t >= 0 && seen_[t] == 0) t -= ptrdiff_t(period);
    return t >= 0 ? x_[t] : otherwise;
  };
  const size_t count = phases(), before = season_ - count;
  cycle_[0] = last_ = newest(ptrdiff_t(context_) - 1, 1, 0.f);
  for (size_t phase = 0; phase < count; ++phase) {
    const size_t step = context_ - count + phase;
    const float value = cycle_[1 + phase] = newest(ptrdiff_t(step), count, last_);
    for (auto t = ptrdiff_t(step); t >= 0; t -= ptrdiff_t(count)) {
      deviation_[t] = (x_[t] - value) * seen_[t];
    }
  }
  for (size_t h = 0, phase = 0; h < horizon_; ++h) {
    slots_[h] = phase < before ? 0 : uint32_t(1 + phase - before);
    if (++phase == season_) phase = 0;
  }
}

void SeasonalWindow::write_base(double* base) const {
  for (size_t h = 0; h < horizon_; ++h) base[h] = centre_ + spread_ * cycle_[slots_[h]];
}

SEQSERVE_WIDE void SeasonalWindow::write_history(float* __restrict history) const {
  const float scale = 1 / error_;
  for (size_t t = 0; t < context_; ++t) {
    history[3 * t] = limited(x_[t], kLimit);
    history[3 * t + 1] = limited(change_[t] * scale, kLimit);
    history[3 * t + 2] = 1 - seen_[t];
  }
}

void SeasonalWindow::write_target(double* target) const {
  for (size_t t = 0; t < context_; ++t) target[t] = seen_[t] ? double(x_[t]) / error_ : kMissing;
}

void SeasonalWindow::profile_guides() {
  const size_t count = phases();
  const ScratchArray<Decays> usual(1 + count);
  Decays level = usual[0] = Decays{};
  for (size_t phase = 0; phase < count; ++phase) {
    level += usual[1 + phase] = phase_mean(deviation_, seen_, context_ - count + phase, count);
  }
  level /= float(season_);
  for (size_t h = 0; h < horizon_; ++h) {
    const Decays shape = usual[slots_[h]] - level;
    for (size_t decay = 0; decay < kDecays; ++decay) {
      guide(kLevel + decay)[h] = level[decay];
      guide(kShape + decay)[h] = shape[decay];
    }
  }
}

void SeasonalWindow::trend_guides() {
  const size_t recent = std::min(std::max<size_t>(season_, 4), context_), first = context_ - recent;
  const float trend = total_change_ / (pairs_ + kTiny);
  const float recent_trend = sum(recent, [&](size_t t) { return change_[first + t]; }) /
                             (sum(recent, [&](size_t t) { return both_[first + t]; }) + kTiny);
  float turns = 1;
  for (size_t h = 0, phase = 0; h < horizon_; ++h) {
    guide(kLastValue)[h] = last_ - cycle_[slots_[h]];
    guide(kLastChange)[h] = change_[context_ - 1];
    guide(kTrend)[h] = trend * turns;
    guide(kRecentTrend)[h] = recent_trend * turns;
    if (++phase == season_) phase = 0, ++turns;
  }
}

void SeasonalWindow::weekly_guides() {
  float *profile = guide(kWeeklyProfile), *change = guide(kWeeklyChange);
  const size_t week = kWeek * season_;
  if (week + season_ > context_) {
    std::fill_n(profile, horizon_, 0.f);
    std::fill_n(change, horizon_, 0.f);
    return;
  }
  for (size_t h = 0; h < horizon_; ++h) {
    profile[h] =
        h < week ? phase_mean(deviation_, seen_, context_ - week + h, week)[0] : profile[h - week];
    const size_t t = context_ - season_ + slots_[h] - 1;
    change[h] = (x_[t] - x_[t - week]) * seen_[t] * seen_[t - week];
  }
}

void SeasonalWindow::constant_guides() {
  const auto both = [&](size_t t) { return seen_[t] * seen_[t + 1]; };
  const auto step = [&](size_t t) { return std::abs(x_[t + 1] - x_[t]) * both(t); };
  const float step_error = sum(context_ - 1, step) / (sum(context_ - 1, both) + kTiny);
  const float trend = total_change_ / (pairs_ + kTiny);
  const auto fill = [&](Guide which, float value) { std::fill_n(guide(which), horizon_, value); };
  fill(kCycleError, std::log(error_) / 2);
  fill(kStepError, std::log((step_error + 0.01f) / (error_ + 0.01f)) / 2);
  fill(kTrendShare, std::abs(trend) / (total_error_ / (pairs_ + kTiny) + 1e-4f));
  fill(kCoverage, std::log(seen_steps_ / float(context_) + 1e-3f) / 4);
}

void SeasonalWindow::classical_guides(const double* values) {
  const float decay = 1 - 1.f / float(std::max(season_, kLeastMemory));
  float errors = kUsualErrors * error_, weights = kUsualErrors, weight = 1;
  for (size_t t = context_; t-- && weight > kLeastWeight; weight *= decay) {
    errors += weight * std::abs(change_[t]), weights += weight * both_[t];
  }
  recent_error_ = errors / weights / error_;
  std::fill_n(guide(kRecentError), horizon_, std::log(recent_error_));
  for (size_t h = 0; h < horizon_; ++h) guide(kMean)[h] = -cycle_[slots_[h]];

  const classical::Window window(values, context_, 1);
  const float zeros = sum(context_, [&](size_t t) { return values[t] == 0 ? 1.f : 0.f; });
  std::fill_n(guide(kZeroShare), horizon_, window.low < 0 ? 0 : zeros / (seen_steps_ + kTiny));
  if (!(spread_ > 0)) {
    std::fill_n(guide(kTheta), horizon_, 0.f);
    std::fill_n(guide(kDamped), horizon_, 0.f);
    return;
  }
  const size_t season = season_ <= window.size() ? season_ : 1;
  const classical::Methods methods(window, season, horizon_, classical::Origins::kNewest);
  const double scale = 1 / spread_;
  classical::Lead lead;
  for (size_t h = 0; h < horizon_; ++h) {
    lead.advance(season);
    const classical::Triple made = methods.forecast(window.size() - 1, lead);
    guide(kTheta)[h] = float((made[0] * window.unit - centre_) * scale) - cycle_[slots_[h]];
    guide(kDamped)[h] = float((made[1] * window.unit - centre_) * scale) - cycle_[slots_[h]];
  }
}

SEQSERVE_WIDE void SeasonalWindow::write_guides(float* __restrict out, size_t stride) {
  profile_guides();
  trend_guides();
  weekly_guides();
  constant_guides();
  float scales[kGuides];
  std::fill_n(scales, kGuides, 1.f);
  const auto bound = [&](size_t which, float largest) {
    const float* steps = guide(which);
    const float power = sum(horizon_, [&](size_t h) { return steps[h] * steps[h]; }) / horizon_;
    scales[which] = 1 / std::max(error_, std::sqrt(power) / largest);
  };
  for (size_t which = 0; which < kCycleError; ++which) {
    bound(which, which == kTrend || which == kRecentTrend ? kLimit : kGuideSize);
  }
  const size_t count = classical_ ? kGuides : kBasicGuides;
  if (classical_) bound(kTheta, kLimit), bound(kDamped, kLimit), bound(kMean, kGuideSize);
  for (size_t h = 0; h < horizon_; ++h) {
    for (size_t which = 0; which < count; ++which) {
      out[h * stride + which] = guide(which)[h] * scales[which];
    }
  }
}

}  // namespace seqserve::forecast
