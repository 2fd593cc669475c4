// The series classifier's filter bank. Callers have checked every shape.
#pragma once

#include <vector>

#include "blocks/layers.h"

namespace seqserve {

// For each threshold and filter, the mean over real steps of clamp(response - threshold, 0, 1).
//
// A filter reads few channels. An input that no filter of a panel reads is skipped, so filters
// that read the same channels should be neighbours.
class FiringRates {
 public:
  // `filters` are in fp32, and `thresholds` is [levels][filters]. With a `ramp`, responses are
  // rounded to whole numbers, and fire fully at that many above a threshold, which fits 16 bits.
  FiringRates(const Linear& filters, const float* thresholds, size_t levels, size_t ramp = 0);

  // y is [items][levels][filters].
  void run(const Machine&, const Batch&, const float* x, float* y) const;

 private:
  // An input that some filter of a panel reads.
  struct Line {
    size_t tap, channel;
    const float* weights;  // [kPanel]
  };

  struct Panel {
    size_t first_line, lines;
    bool biased;
    std::vector<float> thresholds;  // [levels][kPanel]
  };

  Linear filters_;
  size_t levels_, ramp_, channels_;
  std::vector<Line> lines_;
  std::vector<Panel> panels_;
};

}  // namespace seqserve
