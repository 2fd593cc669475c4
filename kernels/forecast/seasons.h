// Finds the one cycle of an item's channels. model_export/graph/forecaster.py explains how.
#pragma once

#include <cstddef>
#include <cstdint>

namespace seqserve::forecast {

// The commonest cycle of values [steps][channels], or 1. `found` has each channel's own, from 1 to
// 366, or is null if they are yet to be found.
size_t vote_on_season(const double* values, size_t steps, size_t channels, const int32_t* found);

}  // namespace seqserve::forecast
