// Finds the length of a series' cycle. model_export/graph/forecaster.py explains how.
#pragma once

#include "forecast/window.h"

namespace seqserve::forecast {

// The cycle that the newest `context` steps of an item show, or 1. Where they are too few to show
// one, it is `calendar_season`, unless that is 0.
size_t item_season(const Primitives&, const Padded& values, size_t item, size_t context,
                   size_t calendar_season);

}  // namespace seqserve::forecast
