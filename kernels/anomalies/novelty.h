// Whether the newest steps, taken together, are unlike all that a channel has shown.
#pragma once

#include "anomalies/profile.h"

namespace seqserve::anomalies {

// What the tracker made of a step.
struct Error {
  double value, change;  // from the last value
  double error, scale, surprise;
  double unit;  // by which the values are rounded, or 0
};

// The weights were fitted on the data that docs/anomalies.md names.
class Novelty {
 public:
  struct Found {
    double surprise;
    bool goes_on;  // it would page, but is part of what has just paged
  };

  Found weigh(const Error& step, Profile& profile, double steps) {
    const Profile::Distances far = profile.measure(step.unit / 4 + step.scale / 20);
    familiar_ = far.values < 3;
    lean_ += 0.3 * (clip(step.error / step.scale, 7) - lean_);
    const double unlike = far.shape + 0.09 * leans_.add(std::abs(lean_), 0.1);

    // Each window that holds a spike is unlike the past, but the spike is over.
    const bool spiked = surprises_[0] > kRare && surprises_[1] < 4 && step.surprise < 4;
    if (spiked) {
      spike_ = std::max(aftermath_ ? spike_ : 0, 1.3 * std::max(unlike_, unlike));
      aftermath_ = kAftermathSteps;
    }
    surprises_[1] = surprises_[0], surprises_[0] = step.surprise, unlike_ = unlike;
    double surprise = surprise_of(unlike);
    if (aftermath_ > 0 && aftermath_-- && unlike < spike_) surprise = below_rare(surprise);

    // The steps that follow something odd are likelier than others to be part of it.
    after_error_ = std::max(0.9 * after_error_, std::min(step.surprise, 20.0) - 6.5);
    after_shape_ = std::max(0.96 * after_shape_, unlike - 0.7);
    const double suspicion = unlike + 0.2 * after_error_ + 0.7 * after_shape_;
    surprise = std::max(surprise, below_rare(surprise_of(suspicion)));

    // A record counts for more the older the range is, and the more else is odd.
    const double support = 0.34 + 0.44 * std::min(step.surprise / kPage, 1.0) +
                           0.39 * std::clamp(far.values, 0.0, 2.0) +
                           1.01 * std::clamp(unlike / kPagedUnlike, 0.0, 1.0);
    const double record = add_to_ranges(step) * support / (1 + square(kTrustedSteps / steps));
    if (record > 1 && steps > 60) surprise = std::max(surprise, kPage + 2 * std::log(record));
    const bool rounding =
        std::max(std::abs(step.change), std::abs(step.error) / 1.5) < 1.01 * step.unit;
    const bool settles = settling_ > 0 && settling_--;
    return page_once(rounding || settles ? below_rare(surprise) : surprise);
  }

  // The steps after a fault are no news, though they break records.
  void settle() { settling_ = kQuietSteps; }

  // Whether the history has values much like the last few.
  bool is_familiar() const { return familiar_; }
  double lean() const { return lean_; }

 private:
  static constexpr double kAftermathSteps = 100, kQuietSteps = 64;
  static constexpr double kPagedUnlike = 1.48;
  static constexpr double kTrustedSteps = 1030;  // at which a record counts half
  static constexpr double kWorse = 5;            // in surprise

  // About 1 normal step in 100 is as unlike the past as the first knot, and 1 in 1,000 the second.
  static double surprise_of(double unlike) {
    constexpr double kKnots[][2] = {{0, 0}, {0.42, 4.6}, {0.75, kRare}, {kPagedUnlike, kPage}};
    for (size_t i = 1; i < std::size(kKnots); ++i) {
      const auto &from = kKnots[i - 1], &to = kKnots[i];
      if (unlike > to[0]) continue;
      return std::max(0.0, from[1] + (to[1] - from[1]) * (unlike - from[0]) / (to[0] - from[0]));
    }
    return kPage + 5 * std::log(unlike / kPagedUnlike);
  }

  // Keeps the order of surprises, but none is rare.
  static double below_rare(double surprise) {
    return surprise > 6 ? 6.9 - 0.9 / (surprise - 5) : surprise;
  }

  // How far the step breaks the channel's records: of its value, mean, error and roughness.
  double add_to_ranges(const Error& step) {
    const double roughness = std::sqrt(std::min(std::abs(step.change), std::abs(step.error)));
    return 5.8 * values_.add(step.value, step.scale) + 9.6 * means_.add(step.value, step.scale) +
           9 * long_means_.add(step.value, step.scale) + 5 * errors_.add(step.error, step.scale) +
           2 * roughness_.add(roughness, std::sqrt(step.scale) / 2);
  }

  // After a page, only something much worse pages again.
  Found page_once(double surprise) {
    if (surprise <= kPage) {
      if (quiet_ > 0) --quiet_;
      return {surprise, false};
    }
    const bool pages = quiet_ <= 0 || surprise > paged_ + kWorse;
    quiet_ = kQuietSteps;
    if (!pages) return {kPage - 1 / surprise, true};
    paged_ = surprise;
    return {surprise, false};
  }

  double lean_;  // a moving mean of the errors
  Peaks leans_;
  double familiar_;
  double surprises_[2], unlike_;  // of the steps before
  double aftermath_, spike_, after_error_, after_shape_;
  Range<1> values_, errors_;
  Range<4> means_;
  Range<16> long_means_;
  Range<64> roughness_;
  double settling_, quiet_, paged_;
};

}  // namespace seqserve::anomalies
