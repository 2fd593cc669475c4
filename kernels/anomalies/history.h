// A channel's newest values, in two bytes each, so that a caller can carry them in a state.
#pragma once

#include <cstdint>

#include "anomalies/numbers.h"

namespace seqserve::anomalies {

constexpr size_t kMemorySteps = 4096, kBlockSteps = 32, kBlocks = kMemorySteps / kBlockSteps;

// Each whole block is rounded to 65,536 levels of its own range. It is rounded whether or not a
// state is asked for, so the scores are the same either way.
class History {
 public:
  struct Kept {
    double steps;
    double open[kBlockSteps];  // the block that is not yet whole
    double lows[kBlocks], spans[kBlocks];
  };

  void attach(Kept& kept, uint16_t* codes) {
    kept_ = &kept, codes_ = codes, size_ = index_below(kept.steps, size_t(1) << 50);
    for (size_t step = oldest(); step < sealed(); step += kBlockSteps) decode(step);
    for (size_t step = sealed(); step < size_; ++step) slot(step) = kept.open[step % kBlockSteps];
  }

  // True if that made a block whole.
  bool add(double value) {
    slot(size_) = kept_->open[size_ % kBlockSteps] = value;
    kept_->steps = ++size_;
    if (size_ % kBlockSteps) return false;
    const size_t first = size_ - kBlockSteps, block = first / kBlockSteps % kBlocks;
    const auto [low, high] = std::minmax_element(kept_->open, kept_->open + kBlockSteps);
    kept_->lows[block] = *low, kept_->spans[block] = *high - *low;
    for (size_t i = 0; i < kBlockSteps; ++i) {
      const double share = (kept_->open[i] - *low) / (*high - *low);
      codes_[block * kBlockSteps + i] = index_below(share * kTopCode + 0.5, kTopCode + 1);
    }
    decode(first);
    return true;
  }

  // Steps count from the channel's first. Those from `oldest` to `size` are kept.
  double operator[](size_t step) const { return values_[step % kSlots]; }
  size_t size() const { return size_; }
  size_t sealed() const { return size_ - size_ % kBlockSteps; }
  size_t oldest() const { return sealed() - std::min(sealed(), kMemorySteps); }
  const Kept& kept() const { return *kept_; }

 private:
  static constexpr size_t kTopCode = 65535, kSlots = 2 * kMemorySteps;

  double& slot(size_t step) { return values_[step % kSlots]; }

  void decode(size_t first) {
    const size_t block = first / kBlockSteps % kBlocks;
    const double low = kept_->lows[block], unit = kept_->spans[block] / kTopCode;
    for (size_t i = 0; i < kBlockSteps; ++i) {
      slot(first + i) = low + unit * codes_[block * kBlockSteps + i];
    }
  }

  Kept* kept_;
  uint16_t* codes_;
  size_t size_;
  double values_[kSlots];
};

}  // namespace seqserve::anomalies
