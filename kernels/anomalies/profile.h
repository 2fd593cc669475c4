// A series' usual distance from its level at each phase of a season, learnt one step at a time.
#pragma once

#include <vector>

#include "anomalies/smoothers.h"

namespace seqserve::anomalies {

class Profile {
 public:
  explicit Profile(size_t season) : phases_(season) {}

  // Whether this step's phase has been seen before.
  bool known() const { return phases_[phase_].count > 0; }
  double usual() const { return phases_[phase_].usual; }
  // How much a profile from few cycles widens an error.
  double inflation() const { return kInflation[std::min(phases_[phase_].count, kCycles)]; }

  // `cleaned` is the value, or what was expected in place of a spike.
  void add(double value, double cleaned, double scale) {
    Phase& phase = phases_[phase_];
    const double change = cleaned - phase.cleaned;
    phase.value = value, phase.cleaned = cleaned;
    if (phase.count == 0) {
      // In the first cycle there is no level yet, so all phases take the same one.
      if (!has_level_) total_ += change, ++filled_;
      phase.usual = phase.recent[0] = phase.recent[1] = value - (has_level_ ? level() : 0);
      if (has_level_) total_ += change, ++filled_;
      phase.count = 1;
      return;
    }
    total_ += change;
    const double distance = value - level();
    const auto [low, high] = std::minmax(phase.recent[0], phase.recent[1]);
    const double median = std::clamp(distance, low, high);
    phase.count = std::min(phase.count + 1, kCycles);
    // What two of three cycles agree on is the new habit. One odd cycle moves it little.
    const double nearest = std::min(std::abs(distance - low), std::abs(distance - high));
    const double habit = std::abs(median - phase.usual);
    if (habit > kOutlier * scale && nearest < habit / 2) {
      phase.usual = median;
    } else {
      phase.usual += clip(distance - phase.usual, kOutlier * scale) / phase.count;
    }
    phase.recent[1] = phase.recent[0], phase.recent[0] = distance;
  }

  // The steps just before this one were no spikes after all.
  void restore(size_t steps) {
    const size_t season = phases_.size();
    for (size_t back = 1; back <= std::min(steps, season - 1); ++back) {
      Phase& phase = phases_[(phase_ + season - back) % season];
      total_ += phase.value - phase.cleaned, phase.cleaned = phase.value;
    }
  }

  // To the next step. True when that ends the first cycle, whose mean is then `level`.
  bool advance() {
    if (++phase_ < phases_.size()) return false;
    phase_ = 0;
    if (has_level_ || !filled_) return false;
    for (Phase& phase : phases_) phase.usual = phase.recent[0] = phase.recent[1] -= level();
    return has_level_ = true;
  }

  // The mean of the newest value at each phase.
  double level() const { return total_ / filled_; }

 private:
  static constexpr int kCycles = 12;  // that it remembers
  // sqrt(1 + 1 / cycles)
  static constexpr double kInflation[kCycles + 1] = {
      1, 1.414, 1.225, 1.155, 1.118, 1.095, 1.080, 1.069, 1.061, 1.054, 1.049, 1.044, 1.041};
  struct Phase {
    double usual = 0, recent[2] = {}, value = 0, cleaned = 0;
    int count = 0;
  };

  std::vector<Phase> phases_;
  size_t phase_ = 0;
  double total_ = 0, filled_ = 0;
  bool has_level_ = false;
};

}  // namespace seqserve::anomalies
