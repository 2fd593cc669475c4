// Finds the length of a channel's cycle.
#pragma once

#include <cstddef>
#include <cstdint>

namespace seqserve::classical {

constexpr size_t kLongestSeason = 366;

// 1 where there is none. `calendar` is the season that the frequency suggests, or 0.
int32_t find_season(const double* values, size_t steps, size_t stride, int32_t calendar);

}  // namespace seqserve::classical
