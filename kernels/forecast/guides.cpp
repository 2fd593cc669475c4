#include "forecast/guides.h"

namespace seqserve::forecast {
namespace {

// Of a cycle's weight, for each cycle of age: a lane for each profile, and one to spare.
constexpr Four kDecay = {0.5f, 0.85f, 1.f, 1.f};
constexpr float kLeastWeight = 1e-4f;
constexpr size_t kWeek = 7;         // cycles
constexpr float kGuideSize = 2;     // the root mean square that no guide exceeds, except the trends
constexpr size_t kLeastMemory = 8;  // steps, over which recent errors fade
constexpr float kUsualErrors = 2;   // imagined ones, that join the recent errors

// The weighted means of the steps newest, newest - period, ... for each rate of decay.
Four phase_mean(const float* x, const float* seen, size_t newest, size_t period) {
  Four weight = {1, 1, 1, 1}, total = {}, count = {};
  for (auto t = ptrdiff_t(newest); t >= 0; t -= ptrdiff_t(period)) {
    total += weight * x[t];
    count += weight * seen[t];
    weight *= kDecay;
    weight = weight > kLeastWeight ? weight : kLeastWeight;
  }
  return total / (count + kTiny);
}

void put(float* to, Four x) { std::memcpy(to, &x, sizeof x); }

}  // namespace

SeasonalWindow::SeasonalWindow(size_t context, size_t horizon, bool classical)
    : context_(context),
      horizon_(horizon),
      classical_(classical),
      memory_(7 * context + 1),
      slots_(horizon),
      usual_(1 + context),
      window_(context),
      methods_(context, 1),
      x_(memory_.data()),
      seen_(x_ + context),
      change_(seen_ + context),
      both_(change_ + context),
      deviation_(both_ + context),
      fading_(deviation_ + context),
      cycle_(fading_ + context) {}

SEQSERVE_WIDE void SeasonalWindow::read(const double* values, size_t season) {
  const Moments moments = standardize(values, context_, x_, seen_);
  if (season != season_) plan_season(season);
  centre_ = moments.centre, spread_ = moments.spread;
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
  if (classical_) fit_classical(values);
}

void SeasonalWindow::plan_season(size_t season) {
  season_ = season;
  const size_t before = season_ - phases();
  for (size_t h = 0, phase = 0; h < horizon_; ++h) {
    slots_[h] = phase < before ? 0 : uint32_t(1 + phase - before);
    if (++phase == season_) phase = 0;
  }
  const float decay = 1 - 1.f / float(std::max(season_, kLeastMemory));
  float weight = 1;
  for (size_t t = context_; classical_ && t--; weight *= decay) {
    fading_[t] = weight > kLeastWeight ? weight : 0;
  }
}

void SeasonalWindow::find_cycle() {
  const auto newest = [&](ptrdiff_t t, size_t period, float otherwise) {
    while (t >= 0 && seen_[t] == 0) t -= ptrdiff_t(period);
    return t >= 0 ? x_[t] : otherwise;
  };
  const size_t count = phases(), first = context_ - count;
  cycle_[0] = last_ = newest(ptrdiff_t(context_) - 1, 1, 0.f);
  for (size_t phase = 0; phase < count; ++phase) {
    deviation_[first + phase] = cycle_[1 + phase] = newest(ptrdiff_t(first + phase), count, last_);
  }
  for (size_t done = count, more; (more = std::min(done, context_ - done)); done += more) {
    std::copy_n(deviation_ + context_ - more, more, deviation_ + context_ - done - more);
  }
  for (size_t t = 0; t < context_; ++t) deviation_[t] = (x_[t] - deviation_[t]) * seen_[t];
}

void SeasonalWindow::fit_classical(const double* values) {
  const float errors = sum(context_, [&](size_t t) { return fading_[t] * std::abs(change_[t]); });
  const float weights = sum(context_, [&](size_t t) { return fading_[t] * both_[t]; });
  recent_error_ = (errors + kUsualErrors * error_) / (weights + kUsualErrors) / error_;
  window_.read(values, context_, 1);
  const double zeros = sum(context_, [&](size_t t) { return values[t] == 0 ? 1.0 : 0.0; });
  zero_share_ = window_.low < 0 ? 0 : float(zeros) / (seen_steps_ + kTiny);
  if (spread_ > 0) methods_.fit(window_, classical_season(), 1);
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

void SeasonalWindow::write_profiles(Steps out) const {
  const size_t count = phases();
  Four level = usual_[0] = Four{};
  for (size_t phase = 0; phase < count; ++phase) {
    level += usual_[1 + phase] = phase_mean(deviation_, seen_, context_ - count + phase, count);
  }
  level /= float(season_);
  for (size_t h = 0; h < horizon_; ++h) {  // the next guide overwrites each spare lane
    put(out[h] + kLevel, level), put(out[h] + kShape, usual_[slots_[h]] - level);
  }
}

void SeasonalWindow::write_trends(Steps out) const {
  const size_t recent = std::min(std::max<size_t>(season_, 4), context_), first = context_ - recent;
  const float trend = total_change_ / (pairs_ + kTiny);
  const float recent_trend = sum(recent, [&](size_t t) { return change_[first + t]; }) /
                             (sum(recent, [&](size_t t) { return both_[first + t]; }) + kTiny);
  float turns = 1;
  for (size_t h = 0, phase = 0; h < horizon_; ++h) {
    put(out[h] + kLastValue, Four{last_ - cycle_[slots_[h]], change_[context_ - 1], trend * turns,
                                  recent_trend * turns});
    if (++phase == season_) phase = 0, ++turns;
  }
}

void SeasonalWindow::write_weekly(Steps out) const {
  const size_t week = kWeek * season_;
  for (size_t h = 0; h < horizon_; ++h) {
    float &profile = out[h][kWeeklyProfile], &change = out[h][kWeeklyChange];
    if (week + season_ > context_) {
      profile = change = 0;
      continue;
    }
    profile = h < week ? phase_mean(deviation_, seen_, context_ - week + h, week)[0]
                       : out[h - week][kWeeklyProfile];
    const size_t t = context_ - season_ + slots_[h] - 1;
    change = (x_[t] - x_[t - week]) * seen_[t] * seen_[t - week];
  }
}

void SeasonalWindow::write_constants(Steps out) const {
  const auto both = [&](size_t t) { return seen_[t] * seen_[t + 1]; };
  const auto step = [&](size_t t) { return std::abs(x_[t + 1] - x_[t]) * both(t); };
  const float step_error = sum(context_ - 1, step) / (sum(context_ - 1, both) + kTiny);
  const float trend = total_change_ / (pairs_ + kTiny);
  const Four constants = {std::log(error_) / 2,
                          std::log((step_error + 0.01f) / (error_ + 0.01f)) / 2,
                          std::abs(trend) / (total_error_ / (pairs_ + kTiny) + 1e-4f),
                          std::log(seen_steps_ / float(context_) + 1e-3f) / 4};
  for (size_t h = 0; h < horizon_; ++h) put(out[h] + kCycleError, constants);
}

void SeasonalWindow::write_classical(Steps out) const {
  classical::Lead lead;
  const double scale = 1 / spread_;
  for (size_t h = 0; h < horizon_; h += 4) {
    double theta[4], damped[4];
    lead.advance(classical_season());
    if (spread_ > 0) methods_.forecast(lead, theta, damped);
    for (size_t i = 0; i < 4 && h + i < horizon_; ++i) {
      const float naive = cycle_[slots_[h + i]];
      const auto distance = [&](const double* made) {
        return spread_ > 0 ? float((made[i] * window_.unit - centre_) * scale) - naive : 0;
      };
      put(out[h + i] + kTheta, Four{distance(theta), distance(damped), -naive, 0});
    }
  }
  limit_sizes(out, kTheta, Four{kLimit, kLimit, kGuideSize, 1});
  const float recent = std::log(recent_error_);
  for (size_t h = 0; h < horizon_; ++h) {
    out[h][kRecentError] = recent, out[h][kZeroShare] = zero_share_;
  }
}

// Puts four guides in units of the error, or in larger ones that keep their root mean squares
// small.
void SeasonalWindow::limit_sizes(Steps out, size_t first, Four largest) const {
  const auto at = [&](size_t h) {
    Four x;
    std::memcpy(&x, out[h] + first, sizeof x);
    return x;
  };
  Four sizes = {};
  for (size_t h = 0; h < horizon_; ++h) sizes += at(h) * at(h);
  sizes /= float(horizon_);
  sizes = Four{std::sqrt(sizes[0]), std::sqrt(sizes[1]), std::sqrt(sizes[2]), std::sqrt(sizes[3])};
  sizes /= largest;
  const Four scales = 1 / (sizes > error_ ? sizes : error_);
  for (size_t h = 0; h < horizon_; ++h) put(out[h] + first, at(h) * scales);
}

SEQSERVE_WIDE void SeasonalWindow::write_guides(Steps out) const {
  write_profiles(out);
  write_trends(out);
  write_weekly(out);
  write_constants(out);
  static_assert(kTrend == 8 && kCycleError == 12);
  limit_sizes(out, 0, Four{} + kGuideSize);
  limit_sizes(out, 4, Four{} + kGuideSize);
  limit_sizes(out, kTrend, Four{kLimit, kLimit, kGuideSize, kGuideSize});
  if (classical_) write_classical(out);
}

}  // namespace seqserve::forecast
