// Position tables in the form that the attention tiles read.
#pragma once

#include <memory>
#include <vector>

#include "primitives.h"

namespace seqserve {

// [at least `positions`][head_width]: cosines, then sines. Layers with one base share a table.
std::shared_ptr<const std::vector<float>> rotary_turns(size_t head_width, float base,
                                                       size_t positions);

// [heads][2 * reach + 1] by key - query -> the table that `Scoring::bias` describes.
std::vector<float> mirror_bias(const float* by_distance, size_t heads, size_t reach);

}  // namespace seqserve
