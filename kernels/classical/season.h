// Finds the length of a channel's cycle.
#pragma once

#include "classical/window.h"

namespace seqserve::classical {

// 1 where there is none. `calendar` is the season that the frequency suggests, or 0.
int32_t season_of(const Window& window, int32_t calendar);

}  // namespace seqserve::classical
