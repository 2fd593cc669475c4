// Turns a trained forecaster's output into quantiles in the user's units.
#pragma once

#include "blocks/machine.h"
#include "forecast/window.h"

namespace seqserve::forecast {

struct Scaled {
  const float* forecast;   // [items][targets][horizon][3]: the median, and two log distances
  const double* base;      // [items][targets][horizon]
  const double* unit;      // [items][targets]
  const double* widening;  // [items][targets]
  size_t items, targets;
};

struct Bands {
  const double* factors;   // [levels]: of the distance below where negative, else of that above
  const double* stretch;   // [horizon]
  const double* log_unit;  // a quantile is this times the sinh of the result. Or null
  size_t levels, horizon;

  // quantiles is [items][levels][horizon][targets].
  void run(const Machine&, const Scaled&, double* quantiles) const;
};

}  // namespace seqserve::forecast
