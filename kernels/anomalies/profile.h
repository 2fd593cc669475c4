// The left matrix profile: how far the newest window of steps is from the nearest earlier one.
//
// A long window is 16 means of a few steps each. That makes it cheap enough to compare afresh at
// each step, so there are no running sums to drift or to carry in a state.
#pragma once

#include "anomalies/history.h"
#include "anomalies/rarity.h"
#include "isa.h"

namespace seqserve::anomalies {

class Profile {
  struct Shape {
    size_t taps, pooled;     // a window has `taps` means, of `pooled` steps each
    size_t memory;           // the newest steps that are searched
    double taper;            // each mean weighs this much of the next, so that no score is late
    double centred, scaled;  // the weights of its distance less its mean, and z-normalised
  };
  static constexpr Shape kShapes[] = {{8, 1, 1536, 0.75, 0.03, 0},
                                      {16, 2, 2048, 0.75, 0.15, 0.15},
                                      {16, 4, kMemorySteps, 0.82, 0.18, 0.1},
                                      {16, 8, kMemorySteps, 0.8, 0.11, 0},
                                      {16, 16, kMemorySteps, 0.7, 0.04, 0.13}};
  static constexpr size_t kCount = std::size(kShapes), kLongest = 256;

 public:
  struct Kept {
    double clear;         // the steps since the last break, such as a gap
    double centre, unit;  // by which values become floats
    Peaks centred[kCount], scaled[kCount], raw;
  };

  // Each is about 1 for the most unlike window of a usual stretch.
  struct Distances {
    double shape;   // of all the windows, whatever their level
    double values;  // of the shortest, as it is
  };

  explicit Profile(History* history) : history_(*history) {}

  void attach(Kept& kept) { kept_ = &kept, index_all(); }

  // Adds a value to the history.
  void add(double value) {
    ++kept_->clear;
    recent_[history_.size() % kLongest] = to_float(value);
    if (!history_.add(value)) return;
    const size_t blocks = history_.sealed() / kBlockSteps;
    const bool recentres = blocks % kRecentredBlocks == 0 || !(blocks & (blocks - 1));
    const bool first_to_vary = !kept_->unit && history_.kept().spans[(blocks - 1) % kBlocks];
    if (!recentres && !first_to_vary) return index_to_end();
    const auto median_and_top = [count = std::min(blocks, kBlocks)](const double* numbers) {
      double sorted[kBlocks] = {};
      std::copy_n(numbers, count, sorted);
      sort_few(sorted, count);
      return std::pair(sorted[count / 2], sorted[count - 1]);
    };
    const auto [usual, widest] = median_and_top(history_.kept().spans);
    kept_->centre = median_and_top(history_.kept().lows).first;
    kept_->unit = usual > 0 ? usual : widest;
    index_all();
  }

  // No window that holds an earlier step is judged.
  void forget_recent() { kept_->clear = 0; }

  // Distances under `noise` mean nothing.
  Distances measure(double noise) {
    // Halving the newest values again and again gives each window's means.
    float pooled[2 * kLongest];
    const float* oldest = recent_ + history_.size() % kLongest;
    std::rotate_copy<const float*>(recent_, oldest, recent_ + kLongest, pooled + kLongest);
    halve<128>(pooled), halve<64>(pooled), halve<32>(pooled), halve<16>(pooled);
    const double floor = noise + 1e-3 * kept_->unit;
    Distances found = {0, 0};
    for (size_t i = 0; i < kCount; ++i) {
      const Shape& shape = kShapes[i];
      Nearest nearest;
      if (!search(i, pooled + 2 * kLongest / shape.pooled - shape.taps, nearest)) continue;
      const double centred = kept_->centred[i].add(unit() * nearest.centred, floor);
      found.shape += shape.centred * centred;
      if (shape.scaled) found.shape += shape.scaled * kept_->scaled[i].add(nearest.scaled, 0.02);
      if (i) continue;
      found.shape += 0.15 * std::max(centred - 1, 0.0);
      found.values = kept_->raw.add(unit() * nearest.raw, floor);
    }
    return found;
  }

 private:
  static constexpr size_t kRecentredBlocks = 32, kApart = 128;
  static constexpr size_t kRoom = kMemorySteps + kRecentredBlocks * kBlockSteps + kSearchSlack;

  // Entry i is for the mean, or the window, that begins at step `first_ + i * pooled`.
  struct Index {
    float values[kRoom], means[kRoom], variances[kRoom], scalings[kRoom];
    size_t size;
  };

  double unit() const { return std::max(kept_->unit, kTiny); }
  float to_float(double value) const { return clip((value - kept_->centre) / unit(), 1e12); }
  static float scaling_of(float variance) { return 1 / std::sqrt(variance + 1e-3f); }

  static const std::array<float, 16>& weights_of(size_t which) {
    static constexpr auto weights = [] {
      std::array<std::array<float, 16>, kCount> all{};
      for (size_t i = 0; i < kCount; ++i) {
        double weight = 1, sum = 0;
        for (size_t k = kShapes[i].taps; k--; weight *= kShapes[i].taper) sum += all[i][k] = weight;
        for (float& each : all[i]) each /= sum;
      }
      return all;
    }();
    return weights[which];
  }

  // Fills [count, 2 count) with the means of the pairs in [2 count, 4 count).
  template <size_t count>
  static void halve(float* means) {
    for (size_t i = count; i < 2 * count; ++i) means[i] = (means[2 * i] + means[2 * i + 1]) / 2;
  }

  void index_all() {
    first_ = history_.oldest();
    for (Index& index : indexes_) index.size = 0;
    index_to_end();
  }

  void index_to_end() {
    const size_t steps = history_.size();
    std::fill_n(recent_, kLongest, 0.f);
    for (size_t t = steps - std::min(steps, kLongest); t < steps; ++t)
      recent_[t % kLongest] = to_float(history_[t]);
    for (size_t i = 0; i < kCount; ++i) {
      const size_t taps = kShapes[i].taps, pooled = kShapes[i].pooled;
      Index& index = indexes_[i];
      const size_t old = index.size, size = index.size = (history_.sealed() - first_) / pooled;
      for (size_t at = old; at < size; ++at) {
        double sum = 0;
        for (size_t k = 0; k < pooled; ++k) sum += history_[first_ + at * pooled + k];
        index.values[at] = to_float(sum / pooled);
      }
      if (size < taps) continue;
      const auto& weights = weights_of(i);
      const size_t from = old < taps ? 0 : old - taps + 1, to = size - taps + 1;
      std::fill(index.means + from, index.means + to, 0.f);
      std::fill(index.variances + from, index.variances + to, 0.f);
      for (size_t k = 0; k < taps; ++k) {
        for (size_t at = from; at < to; ++at) index.means[at] += weights[k] * index.values[at + k];
      }
      for (size_t k = 0; k < taps; ++k) {
        for (size_t at = from; at < to; ++at) {
          const float gap = index.values[at + k] - index.means[at];
          index.variances[at] += weights[k] * gap * gap;
        }
      }
      for (size_t at = from; at < to; ++at) index.scalings[at] = scaling_of(index.variances[at]);
    }
  }

  // The root mean square distances from these newest means to the nearest earlier ones.
  bool search(size_t which, const float* newest, Nearest& nearest) const {
    const size_t taps = kShapes[which].taps, pooled = kShapes[which].pooled;
    const size_t length = taps * pooled, size = history_.size();
    // The nearest window must not be an earlier part of the same anomaly.
    const size_t apart = std::max(length, std::min(kApart, size / 4));
    const size_t end = std::min(history_.sealed(), size - std::min(size, apart));
    if (kept_->clear < length || end < history_.oldest() + 2 * length + 16) return false;

    const auto& weights = weights_of(which);
    float query[16], mean = 0, variance = 0;
    for (size_t k = 0; k < taps; ++k) mean += weights[k] * newest[k];
    for (size_t k = 0; k < taps; ++k) {
      const float gap = newest[k] - mean;
      variance += weights[k] * gap * gap, query[k] = -2 * weights[k] * gap;
    }
    const Index& index = indexes_[which];
    const size_t start = history_.sealed() - std::min(history_.sealed(), kShapes[which].memory);
    const size_t from = (start - first_) / pooled, count = (end - start) / pooled - taps + 1;
    const Nearest found =
        isa_.find_nearest({index.values + from, index.means + from, index.variances + from,
                           index.scalings + from, count, taps, query, mean});
    const float own = variance - 1e-6f * std::abs(mean) * std::sqrt(variance);  // less its rounding
    const float scaling = scaling_of(variance);
    const auto root = [](float x) { return x > 0 ? std::sqrt(x) : 0; };
    nearest = {root(found.raw + own), root(found.centred + own),
               root((2 * variance * scaling + found.scaled) * scaling)};
    return true;
  }

  History& history_;
  const Primitives& isa_ = active_isa();
  Kept* kept_;
  size_t first_;
  float recent_[kLongest];  // step t is at t % kLongest
  Index indexes_[kCount];
};

}  // namespace seqserve::anomalies
