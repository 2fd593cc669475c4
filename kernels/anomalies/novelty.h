// Whether a step shows something new: a value, a mean, an error or a roughness beyond all that the
// channel has had. After one such alarm it keeps quiet for a while.
#pragma once

#include "anomalies/tracker.h"

namespace seqserve::anomalies {

// A moving mean over about `span` steps, and the range that it has kept to.
class Record {
 public:
  // It counts as new from `margin` of its range beyond that range.
  Record(size_t span, double margin)
      : period_(span > 1 ? 2 * span : 1),
        settled_(2 * span),
        trusted_(std::max<size_t>(8 * span, 32)),
        rate_(1.0 / span),
        margin_(margin),
        span_(span),
        noise_(kBeyondNoise / std::sqrt(2.0 * span - 1)) {}

  // How new the mean is with `x`, in margins. `scale` is that of the noise in `x`, and `calm`
  // counts the steps since the tracker's last outlier.
  double add(double x, double scale, size_t calm) {
    mean_ = count_++ ? mean_ + rate_ * (x - mean_) : x;
    if (count_ <= settled_) {
      range_ = waiting_ = held_ = {mean_, mean_};
      return 0;
    }
    double strength = 0;
    const double excess = std::max(mean_ - held_.high, held_.low - mean_);
    if (excess > 0) {
      strength = excess / (margin_ * std::max(held_.high - held_.low, scale));
      // A mean that keeps leaving its range, as on a trend, must first come to rest.
      drifted_ |= strength > 0.5;
      // Noise sets records too, but small ones, and without a surprise.
      const bool beyond_noise = calm < span_ || excess > noise_ * scale;
      const bool record = mean_ > range_.high || mean_ < range_.low;
      if (!record || !at_rest_ || !beyond_noise || count_ <= trusted_) strength = 0;
    }
    range_ = {std::min(range_.low, mean_), std::max(range_.high, mean_)};
    // A slow mean is compared with an older range, or else it would push its range along.
    if (++tick_ == period_ / 2) waiting_ = range_;
    if (tick_ == period_) {
      held_ = period_ > 1 ? waiting_ : range_;
      at_rest_ = period_ == 1 || !drifted_ || (at_rest_ && !drifted_before_);
      drifted_before_ = drifted_, drifted_ = false, tick_ = 0;
    }
    return strength;
  }

 private:
  static constexpr double kBeyondNoise = 2.5;  // the mean's standard deviations
  struct Range {
    double low, high;
  };

  const size_t period_, settled_, trusted_;
  const double rate_, margin_;
  const size_t span_;
  const double noise_;
  size_t count_ = 0, tick_ = 0;
  double mean_ = 0;
  Range range_{}, waiting_{}, held_{};
  bool at_rest_ = false, drifted_ = false, drifted_before_ = false;
};

class Novelty {
 public:
  // The strength of this step's alarm, from 1 up, or 0. `seasonal` is the tracker's.
  double add(const Step& step, double seasonal) {
    if (std::isnan(step.value)) return 0;
    double strength = 0;
    if (!std::isnan(step.scale)) {
      const double adjusted = step.value - seasonal, scale = step.scale;
      // The step after a spike changes much, but as expected.
      const double change =
          std::sqrt(std::min(std::abs(step.value - previous_), std::abs(step.error)));
      calm_ = std::abs(step.error) > kSurprise * scale ? 0 : calm_ + 1;
      strength = std::max(
          {raw_value_.add(step.value, scale, calm_), raw_mean_.add(step.value, scale, calm_),
           value_.add(adjusted, scale, calm_), short_mean_.add(adjusted, scale, calm_),
           long_mean_.add(adjusted, scale, calm_), error_.add(step.error, scale, calm_),
           roughness_.add(change, std::sqrt(scale) / 2, calm_)});
    }
    previous_ = step.value;
    if (quiet_ && !--quiet_) peak_ = 0;
    const bool alarms = strength >= 1 && strength > kWorse * peak_;
    if (alarms) quiet_ = kQuietSteps;
    if (quiet_) peak_ = std::max(peak_, strength);
    return alarms ? strength : 0;
  }

 private:
  static constexpr size_t kQuietSteps = 100;
  static constexpr double kSurprise = 4;
  static constexpr double kWorse = 4;  // times the quiet time's strongest, to end that time

  Record raw_value_{1, 0.05}, raw_mean_{4, 0.05};
  Record value_{1, 0.05}, short_mean_{4, 0.1}, long_mean_{16, 0.08};  // without the season
  Record error_{1, 0.4}, roughness_{64, 0.4};
  double previous_ = 0, peak_ = 0;
  size_t quiet_ = 0, calm_ = 0;
};

}  // namespace seqserve::anomalies
