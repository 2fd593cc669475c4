// The series classifier's filter bank. Callers have checked every shape.
#pragma once

#include <vector>

#include "blocks/layers.h"

namespace seqserve {

// For each threshold and filter, the mean over real steps of clamp(response - threshold, 0, 1).
//
// Weights that are zero are skipped. A squad of filters takes as long as its fullest one, so
// filters with equally many weights should be neighbours.
class FiringRates {
 public:
  // `filters` are in fp32, and `thresholds` is [levels][filters]. With a `ramp`, responses are
  // rounded to whole numbers, and fire fully at that many above a threshold, which fits 16 bits.
  FiringRates(const Linear& filters, const float* thresholds, size_t levels, size_t ramp = 0);

  // y is [items][levels][filters].
  void run(const Machine&, const Batch&, const float* x, float* y) const;

 private:
  Linear filters_;
  size_t levels_, ramp_, stride_;
  // See FilterBank.
  std::vector<FilterTerm> terms_;
  std::vector<size_t> starts_ = {0};
  std::vector<float> thresholds_;
  std::vector<uint32_t> feet_, tops_;
};

}  // namespace seqserve
