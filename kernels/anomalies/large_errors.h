// A series' newest large errors. Where such errors are common, one more is no surprise.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

namespace seqserve::anomalies {

class LargeErrors {
 public:
  // `step` counts the errors of any size so far. A run of large ones is kept as its largest.
  void add(double size, size_t step) {
    if (count_ && step == newest_ + 1) {
      double& kept = sizes_[(count_ - 1) % kKept];
      kept = std::max(kept, size);
    } else {
      if (count_ >= kKept) oldest_ = steps_[count_ % kKept];
      sizes_[count_ % kKept] = size, steps_[count_ % kKept] = step, ++count_;
    }
    newest_ = step;
  }

  // About the share of steps with an error of this size or more.
  double share(double size, size_t step) const {
    const auto as_large = [&](double each) { return each >= size; };
    const double count = std::count_if(sizes_.begin(), sizes_.begin() + kept(), as_large);
    return count > kForgiven ? kDiscount * (count - kForgiven) / (step - oldest_) : 0;
  }

  // The inverse of `share`: errors up to this size are more common than `wanted`.
  double size_at(double wanted, size_t step) const {
    const size_t rank = kForgiven + wanted * (step - oldest_) / kDiscount;
    if (rank >= kept()) return 0;
    std::array<double, kKept> sorted = sizes_;
    const auto first = sorted.begin();
    std::nth_element(first, first + rank, first + kept(), std::greater<>());
    return sorted[rank];
  }

 private:
  static constexpr size_t kKept = 64;
  static constexpr double kForgiven = 8;     // so that a few anomalies do not hide the next
  static constexpr double kDiscount = 0.75;  // so that on normal noise the normal tail decides

  size_t kept() const { return std::min(count_, kKept); }

  std::array<double, kKept> sizes_{};
  std::array<size_t, kKept> steps_{};
  size_t count_ = 0, oldest_ = 0, newest_ = 0;
};

}  // namespace seqserve::anomalies
