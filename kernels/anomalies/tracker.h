// Predicts a channel's next value with the best of many exponential smoothers.
//
// Each family of smoothers moves by its own guess of the next change, and then towards the value.
// The seasonal guesses are read from the history, so a new season needs nothing relearnt.
#pragma once

#include <vector>

#include "anomalies/history.h"
#include "classical/season.h"

namespace seqserve::anomalies {

constexpr double kOutlier = 3.5;  // in units of the errors' scale
constexpr size_t kLongestSeason = 2016;

class Tracker {
 public:
  // The season that these values show, where `usual` is the calendar's or 0.
  void choose_season(const History& history, size_t usual) {
    const size_t size = history.size();
    if (size < chosen_until_) return;
    chosen_until_ = size + (size < 1200 ? std::max<size_t>(size / 3, 8) : kMemorySteps);
    season_ = usual;
    if (size < 12 || (size < 2 * usual && usual <= 24)) return;
    std::vector<double> values(std::min(size, kSeasonSteps));
    for (size_t i = 0; i < values.size(); ++i) values[i] = history[size - values.size() + i];
    pull_in(values);
    const size_t found = classical::find_season(values.data(), values.size(), 1,
                                                2 * usual <= values.size() ? usual : 0);
    if (found > 1) season_ = found;
  }

  // Moves on to the next step, and returns its expected value. `cycle` is a second, longer
  // season or 0, and `guide` is the change that a network expects or NaN.
  double predict(const History& history, size_t cycle, double guide, double scale) {
    const double changes[kFamilies] = {
        0, drift_,
        seasonal_change(history, index_below(season_, kLongestSeason + 1), scale, owed_[0]),
        cycle == season_ ? NAN : seasonal_change(history, cycle, scale, owed_[1]), guide};
    const double level = smoother(best_).level, loss = smoother(best_).loss;
    size_t best = 0;
    for (size_t f = 0; f < kFamilies; ++f) {
      Family& family = families_[f];
      if (std::isnan(changes[f])) {
        family.age = 0;
        continue;
      }
      for (size_t r = 0; r < kRates; ++r) {
        Smoother& each = family.smoothers[r];
        if (!family.age) each = {level, loss};
        each.level += changes[f];
        if (each.loss < smoother(best).loss) best = f * kRates + r;
      }
      family.age = std::max(family.age, 1.0);
    }
    best_ = best;
    return smoother(best_).level;
  }

  // The error of the chosen smoother, unless another has good reason to expect this value.
  double excuse(double value, const History& history, size_t cycle, double scale) const {
    const double own = value - smoother(best_).level;
    const size_t family = index_below(best_ / kRates, kFamilies);
    const double season = family == kSeasonal ? season_ : family == kCyclic ? cycle : 0;
    double other = own;
    if (history.size() < 3 * season) {  // so few cycles may echo an anomaly
      other = value - families_[kPlain].best().level;
    } else if (families_[kGuided].age && family != kGuided) {  // such as a rare promotion
      other = value - families_[kGuided].best().level;
    }
    return std::abs(own) > kOutlier * scale && std::abs(other) < 2 * scale ? other : own;
  }

  // With `held_out`, the smoothers are judged on the value but do not follow it.
  void learn(double value, double limit, bool held_out) {
    const double change = value - previous_;
    for (Family& family : families_) {
      if (!family.age) continue;
      // The slow smoothers are plain means over their first steps.
      const double least_rate = 1 / family.age;
      for (size_t r = 0; r < kRates; ++r) {
        Smoother& each = family.smoothers[r];
        const double error = value - each.level;
        each.loss = 0.998 * each.loss + square(std::min(std::abs(error), 4 * limit));
        if (!held_out) each.level += std::max(kRate[r], least_rate) * error;
      }
      family.age += !held_out;
    }
    if (!held_out && has_previous_) {
      drift_ += std::max(0.05, 1 / ++changes_) * clip(change - drift_, 2 * limit);
    }
    previous_ = value, has_previous_ = !held_out;
  }

  double level() const { return smoother(best_).level; }
  // No drift is trusted for long without values.
  void skip() { has_previous_ = 0, drift_ *= 0.95; }

  void jump_to(double value) {
    for (Family& family : families_) {
      for (Smoother& each : family.smoothers) each.level = value;
      family.age = std::min(family.age, 2.0);
    }
    previous_ = value, has_previous_ = 1;
  }

 private:
  enum { kPlain, kDrifting, kSeasonal, kCyclic, kGuided, kFamilies };
  static constexpr size_t kRates = 4, kCycles = 8, kSeasonSteps = 2048;
  static constexpr double kRate[kRates] = {0.02, 0.15, 0.45, 1};

  struct Smoother {
    double level, loss;
  };
  struct Family {
    Smoother smoothers[kRates];
    double age;  // 0 while it has no guess
    const Smoother& best() const {
      return *std::min_element(smoothers, smoothers + kRates,
                               [](const auto& a, const auto& b) { return a.loss < b.loss; });
    }
  };

  const Smoother& smoother(double number) const {
    const size_t index = index_below(number, kFamilies * kRates);
    return families_[index / kRates].smoothers[index % kRates];
  }

  // The mean change at this phase of earlier cycles. No cycle counts for more than a few scales
  // from their median. What was cut off is owed for a step, so a spike's rise and fall cancel.
  static double seasonal_change(const History& history, size_t season, double scale, double* owed) {
    const size_t size = history.size(), kept = size - history.oldest();
    if (season < 2 || kept <= season) return NAN;
    const size_t count = std::min((kept - 1) / season, kCycles);
    double changes[kCycles] = {}, sorted[kCycles] = {};
    for (size_t k = 0; k < count; ++k) {
      const size_t then = size - (k + 1) * season;
      sorted[k] = changes[k] = history[then] - history[then - 1];
    }
    sort_few(sorted, count);
    const double low = sorted[(count - 1) / 2], high = sorted[count / 2];
    const double middle = std::abs(low) < std::abs(high) ? low : high, limit = 4 * scale;
    double sum = 0;
    for (size_t k = 0; k < count; ++k) {
      const double gap = changes[k] - middle;
      const bool repays = owed[k] && std::abs(gap + owed[k]) < 2 * limit;
      const double counted = repays ? gap + owed[k] : clip(gap, limit);
      owed[k] = repays ? 0 : gap - counted, sum += counted;
    }
    return middle + sum / count;
  }

  // Keeps values within one width of their middle 90%, or else a huge spike would hide the season.
  static void pull_in(std::vector<double>& values) {
    std::vector<double> sorted;
    std::copy_if(values.begin(), values.end(), std::back_inserter(sorted),
                 [](double value) { return std::isfinite(value); });
    if (sorted.size() < 2) return;
    const auto low = sorted.begin() + sorted.size() / 20;
    const auto high = sorted.end() - 1 - sorted.size() / 20;
    std::nth_element(sorted.begin(), low, sorted.end());
    std::nth_element(low + 1, high, sorted.end());
    const double width = *high - *low;
    if (width == 0) return;
    for (double& value : values) value = std::clamp((value - *low) / width, -1.0, 2.0);
  }

  Family families_[kFamilies];
  double owed_[2][kCycles];
  double best_, season_, chosen_until_;
  double drift_, changes_, previous_, has_previous_;
};

}  // namespace seqserve::anomalies
