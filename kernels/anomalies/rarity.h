// Four ways to tell how rare a number is, each from the earlier numbers of its own kind.
#pragma once

#include <array>

#include "anomalies/numbers.h"

namespace seqserve::anomalies {

// The distribution of a channel's errors, in units of their scale. It is counted, not assumed, so
// a level keeps its meaning on heavy tails. Beyond the few largest errors it is extrapolated.
class Tail {
 public:
  void add(double size) {
    largest_ = std::max(size, largest_ * (1 - 1 / kRemembered));
    for (size_t bin = 0, last = index_below(place_of(size), kBins); bin <= last; ++bin) {
      ++above_[bin];
    }
    // The first errors come from a tracker that has not learnt the seasons, so they fade.
    if (++seen_ >= fades_at_) {
      for (double& count : above_) count *= seen_ > 200 ? 0.87 : 1;
      fades_at_ = seen_ + std::min(seen_ / 4, kRemembered / 4);
    }
    if (above_[0] < 64 || ++unfitted_ >= 8) fit();
  }

  double surprise(double size) const {
    if (size <= known_.size) return std::log(count_at(0) / count_between(place_of(size)));
    if (size <= rare_.size) return known_.line_to(rare_, size);
    if (size <= page_.size) return rare_.line_to(page_, size);
    return kPage + kSteepness * std::log(size / page_.size);
  }

  // The inverse of `surprise`.
  double size_of(double surprise) const {
    if (surprise <= known_.surprise) return size_at(count_at(0) * std::exp(-surprise));
    if (surprise <= rare_.surprise) return known_.size_towards(rare_, surprise);
    if (surprise <= kPage) return rare_.size_towards(page_, surprise);
    return page_.size * std::exp((surprise - kPage) / kSteepness);
  }

  // About how many errors were this large.
  double count_from(double size) const { return above_[index_below(place_of(size), kBins)]; }

  // Where the counted errors end.
  double largest_usual() const { return known_.size; }

 private:
  static constexpr size_t kBins = 56;
  static constexpr double kPerOctave = 4, kSmallest = 0.25;  // the first bin begins at 0
  static constexpr double kRemembered = 16384;
  static constexpr double kSteepness = 5;  // surprise for each e-fold past `page_`
  static constexpr double kLeastPaged = 4.35;
  static constexpr double kPrior = 16;
  static constexpr double kHalf = 0.25;  // added to a count, so that an empty bin has a logarithm

  struct Knot {
    double size, surprise;
    double line_to(const Knot& to, double at) const {
      return surprise + (to.surprise - surprise) * (at - size) / (to.size - size);
    }
    double size_towards(const Knot& to, double at) const {
      return size + (to.size - size) * (at - surprise) / (to.surprise - surprise);
    }
  };

  static double place_of(double size) {
    return size < kSmallest ? size / kSmallest : 1 + kPerOctave * std::log2(size / kSmallest);
  }
  static double size_of_place(double place) {
    return kSmallest * (place < 1 ? place : std::exp2((place - 1) / kPerOctave));
  }

  // The errors in this bin or above, after `kPrior` imagined ones from a normal distribution.
  double count_at(size_t bin) const {
    static const auto prior = [] {
      std::array<double, kBins> counts;
      for (size_t i = 0; i < kBins; ++i) counts[i] = kPrior * std::erfc(size_of_place(i) / 1.5);
      return counts;
    }();
    return above_[bin] + prior[bin];
  }

  // Counts fall geometrically within a bin.
  double count_between(double place) const {
    const size_t bin = index_below(place, kBins - 1);
    const double from = count_at(bin) + kHalf, to = count_at(bin + 1) + kHalf;
    return from * std::pow(to / from, std::min(place - bin, 1.0)) - kHalf;
  }

  double size_at(double count) const {
    size_t bin = 0;
    while (bin + 1 < kBins && count_at(bin + 1) >= count) ++bin;
    if (bin + 1 == kBins) return largest_;  // many errors are off the scale
    const double from = count_at(bin) + kHalf, to = count_at(bin + 1) + kHalf;
    return size_of_place(bin + std::log(from / (count + kHalf)) / std::log(from / to));
  }

  void fit() {
    // The largest few may be anomalies, which must not hide the next.
    const double total = count_at(0), few = std::clamp(0.4 * std::sqrt(total), 2.5, 6.0);
    known_ = {size_at(few), std::log(total / few)};
    // The tail goes on exponentially if it is light, and as a power if it is heavy.
    const double ratio = std::min(known_.size / size_at(5 * few), 3.0);
    const double fifths = std::max(kRare - known_.surprise, 0.0) / std::log(5.0);
    const double light = 1 + (1 - 1 / ratio) * fifths, heavy = std::pow(ratio, fifths);
    const double weight = std::clamp((known_.size - 3.3) / 1.5, 0.0, 1.0);
    rare_ = {known_.size * (light + weight * (heavy - light)), std::max(kRare, known_.surprise)};
    // A short series says too little of its tail to excuse much.
    rare_.size = std::max(1.001 * known_.size,
                          std::min(rare_.size, 3.6 * std::pow(std::max(total / 130, 1.0), 1.2)));
    // A long series has more steps on which to page falsely, the more so if its tail is heavy.
    const double heaviness = std::min(rare_.size / 3.5, 4.0);
    const double margin =
        1.2 + 0.14 * std::max(0.0, std::log(total / 100)) * heaviness * std::sqrt(heaviness);
    page_ = {std::max(margin * rare_.size, kLeastPaged), kPage};
    unfitted_ = 0;
  }

  double above_[kBins];
  Knot known_, rare_, page_;
  double largest_, unfitted_, seen_, fades_at_;
};

// The mean and the highest of a distance in each of the newest stretches of steps. An anomaly
// spoils only a stretch or two, however high it goes.
class Peaks {
 public:
  // Returns 0 for a usual distance, and about 1 for the highest of a usual stretch. It is less
  // while few are known. Differences under `floor` mean nothing.
  double add(double distance, double floor) {
    const double width = high_ - usual_ + high_ / 20 + floor, trust = seen_ / (seen_ + kTrusted);
    const double height = count_ < kLeast ? 0 : trust * (distance - usual_) / width;
    keep(distance);
    return std::clamp(height, -1.0, 1e12);
  }

 private:
  static constexpr size_t kKept = 16, kLeast = 6, kShortest = 8, kDoublings = 5;
  static constexpr double kTrusted = 500;  // with this many known, a height counts half

  void keep(double distance) {
    ++seen_, sum_ += distance, highest_ = std::max(highest_, distance);
    if (++filled_ < kShortest * (1 << index_below(doublings_, kDoublings + 1))) return;
    const size_t count = index_below(count_, kKept) + 1;
    means_[count - 1] = sum_ / filled_, peaks_[count - 1] = highest_;
    sum_ = highest_ = filled_ = 0, count_ = count;
    usual_ = quantile(means_, count, 0.5), high_ = quantile(peaks_, count, 0.63);
    if (count == kKept) make_room();
  }

  static double quantile(const double* numbers, size_t count, double share) {
    double sorted[kKept] = {};
    std::copy_n(numbers, count, sorted);
    sort_few(sorted, count);
    return sorted[size_t(share * count)];
  }

  // Stretches double in length until they span the history. Then the oldest leaves.
  void make_room() {
    if (doublings_ >= kDoublings) {
      std::copy(means_ + 1, means_ + kKept, means_), std::copy(peaks_ + 1, peaks_ + kKept, peaks_);
      count_ = kKept - 1;
      return;
    }
    for (size_t i = 0; i < kKept / 2; ++i) {
      means_[i] = (means_[2 * i] + means_[2 * i + 1]) / 2;
      peaks_[i] = std::max(peaks_[2 * i], peaks_[2 * i + 1]);
    }
    count_ = kKept / 2, ++doublings_;
  }

  double means_[kKept], peaks_[kKept], count_, doublings_;
  double sum_, highest_, filled_;  // of the stretch that is not yet whole
  double usual_, high_, seen_;
};

// A moving mean over about `span` steps, and the range that it has kept to.
template <int span>
class Range {
 public:
  // How far the mean has left that range with `x`, as a share of its width.
  double add(double x, double least_width) {
    mean_ += (x - mean_) / std::min<double>(++count_, span);
    if (count_ <= 2 * span) {
      newest_ = waiting_ = held_ = {mean_, mean_};
      return 0;
    }
    const double excess = std::max(mean_ - held_.high, held_.low - mean_);
    const double share = excess / std::max(held_.high - held_.low, least_width);
    const bool record = mean_ > newest_.high || mean_ < newest_.low;
    newest_ = {std::min(newest_.low, mean_), std::max(newest_.high, mean_)};
    // A slow mean is compared with an older range, or else it would push its range along.
    if (span == 1)
      held_ = newest_;
    else if (++tick_ >= span)
      held_ = waiting_, waiting_ = newest_, tick_ = 0;
    return record ? share : 0;
  }

 private:
  struct Bounds {
    double low, high;
  };
  double count_, tick_, mean_;
  Bounds newest_, waiting_, held_;
};

// Runs of steps that have some property, such as being missing.
class Runs {
 public:
  // The surprise of the run so far: 0, or enough to page. A run is judged by the share of steps
  // that have the property and by earlier runs, so nights and weekends soon become usual.
  double add(bool holds, double shortest) {
    if (!holds) {
      if (length_ > second_) second_ = std::min(length_, longest_);
      longest_ = std::max(longest_, length_);
      // One long run says little about how often a run begins.
      held_ += std::min(length_, 1 + 2 * second_), ++broken_, length_ = 0;
      longest_ *= kMemory, second_ *= kMemory;
      return 0;
    }
    const double share = (held_ + 0.5) / (held_ + broken_ + 1);
    const double needed = std::max({shortest, 6 * second_, 14 / -std::log(share)});
    return ++length_ < needed || broken_ < 10 ? 0 : kPage + 1 + 2 * std::log(length_ / needed);
  }

  double length() const { return length_; }

 private:
  static constexpr double kMemory = 1 - 1.0 / 32768;
  double length_, longest_, second_, held_, broken_;
};

}  // namespace seqserve::anomalies
