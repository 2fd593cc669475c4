// Follows one channel a step at a time, without the model: what it expects, and how wrong it has
// been. It reads the whole history for less than one run of a model costs.
#pragma once

#include "anomalies/large_errors.h"
#include "anomalies/profile.h"
#include "anomalies/smoothers.h"

namespace seqserve::anomalies {

// What the tracker made of one step. `expected`, `scale` and `usual` precede the step.
struct Step {
  double value;
  double expected;
  double error;    // from `expected`, or from the level before a shift if the step returns to it
  double scale;    // the errors' standard deviation; NaN while too few are known
  double degrees;  // of freedom in that
  double common;   // the share of earlier errors that were as large
  double usual;    // the size of error for which `common` is the share asked for
  double novelty;  // from 1 up where the step shows something new, else 0
  double jumped;   // 1 where the step sets a new level
  double cleaned;  // the value, or `expected` in place of a rare spike
};

class Tracker {
 public:
  explicit Tracker(size_t season) : profile_(season), has_season_(season > 1) {}

  Step read(double value) {
    const bool by_season = season_learnt_ && profile_.known() && season_helps();
    const Smoothers& chosen = by_season ? seasonal_ : plain_;
    const double inflation = by_season ? profile_.inflation() : 1;
    Step step{};
    step.value = step.cleaned = value;
    step.expected = chosen.levels[chosen.best()] + (by_season ? profile_.usual() : 0);
    step.error = value - step.expected;
    step.scale = std::max(std::sqrt(variance_) * inflation, kRounding * std::abs(step.expected));
    step.scale = std::max(step.scale, kTiny);
    step.degrees = std::min(0.75 * errors_ + 0.5, 2.0 * kScaleSteps);
    const bool can_judge = steps_ >= kLeastSteps && errors_ >= kLeastErrors;
    if (!can_judge) step.scale = NAN;
    if (!std::isnan(value)) {
      const bool held_out = can_judge && examine(step);
      // Errors from before the season is learnt would make the scale too wide.
      if (has_season_ ? season_learnt_ : steps_ > 0) learn_scale(step, inflation, can_judge);
      learn_level(step, held_out, can_judge ? step.scale : INFINITY);
    }
    if (has_season_ && profile_.advance()) {
      seasonal_.jump_to(profile_.level());
      season_learnt_ = true;
      plain_.losses.fill(0);
    }
    return step;
  }

  double usual_error(double share) const { return large_.size_at(share, errors_); }
  // The usual distance from the level at the coming step.
  double seasonal_part() const { return season_learnt_ && profile_.known() ? profile_.usual() : 0; }

 private:
  static constexpr size_t kLeastSteps = 10, kLeastErrors = 5, kScaleSteps = 128;
  static constexpr size_t kShiftSteps = 3;    // far off on one side in a row make a new level
  static constexpr size_t kReturnSteps = 64;  // within these, going back to the old one is normal
  static constexpr double kLarge = 2.5, kStillOff = 2;
  static constexpr double kRounding = 1e-6, kTiny = 1e-100;
  static constexpr double kBurstRate = 1.0 / 16, kBurst = 0.3;

  bool season_helps() const {
    return seasonal_.losses[seasonal_.best()] <= plain_.losses[plain_.best()];
  }

  // Tells spikes from shifts. True for a step that the levels should not follow.
  bool examine(Step& step) {
    const double limit = kOutlier * step.scale, size = std::abs(step.error);
    if (size > limit && steps_ < returns_until_ && std::abs(step.error + shift_) < limit) {
      step.error += shift_, step.jumped = 1, returns_until_ = run_ = 0;
      return false;
    }
    if (size > kLarge * step.scale) {
      step.common = large_.share(size, errors_);
      large_.add(size, errors_);
    }
    const bool goes_on = run_ && size > kStillOff * step.scale && (step.error > 0) == rising_;
    run_ = goes_on ? run_ + 1 : size > limit;
    rising_ = step.error > 0;
    if (run_ == kShiftSteps) {
      shift_ = step.error + (steps_ < returns_until_ ? shift_ : 0);
      step.jumped = 1, returns_until_ = steps_ + kReturnSteps, run_ = 0;
    }
    if (run_ && !step.common) step.cleaned = step.expected;
    return run_;
  }

  // An outlier counts only up to the limit, unless there is a burst of them.
  void learn_scale(const Step& step, double inflation, bool can_judge) {
    double size = std::abs(step.error);
    if (can_judge) {
      outliers_ += kBurstRate * ((size > kOutlier * step.scale) - outliers_);
      if (outliers_ < kBurst) size = std::min(size, kOutlier * step.scale);
    }
    // The first errors are the least typical, so each weighs as much as its number.
    const double rate = std::max(2.0 / (++errors_ + 1), 1.0 / kScaleSteps);
    variance_ += rate * (square(size / inflation) - variance_);
  }

  void learn_level(const Step& step, bool held_out, double scale) {
    const double value = step.value, limit = kOutlier * scale, least_rate = 1.0 / ++since_jump_;
    const auto update = [&](Smoothers& smoothers, double x) {
      if (steps_) smoothers.add_losses(x, limit);
      if (step.jumped) {
        smoothers.jump_to(x);
      } else if (!held_out) {
        smoothers.follow(x, least_rate);
      }
    };
    update(plain_, value);
    if (season_learnt_ && profile_.known()) update(seasonal_, value - profile_.usual());
    if (step.jumped) profile_.restore(kShiftSteps - 1);
    if (has_season_) profile_.add(value, held_out ? step.expected : value, scale);
    if (step.jumped) since_jump_ = 1;
    ++steps_;
  }

  Smoothers plain_, seasonal_;
  Profile profile_;
  LargeErrors large_;
  const bool has_season_;
  bool season_learnt_ = false;
  size_t steps_ = 0, errors_ = 0, since_jump_ = 0;
  double variance_ = 0;
  double outliers_ = 0;  // their recent share
  size_t run_ = 0;       // steps in a row that are far off on one side
  bool rising_ = false;
  double shift_ = 0;
  size_t returns_until_ = 0;
};

}  // namespace seqserve::anomalies
