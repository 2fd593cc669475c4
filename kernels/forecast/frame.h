// Everything that a trained forecaster's network reads, from raw values. A row is one channel.
#pragma once

#include "blocks/machine.h"
#include "forecast/covariates.h"
#include "forecast/guides.h"

namespace seqserve::forecast {

constexpr size_t kHistoryFeatures = 3;

struct FrameInputs {
  Padded values, covariates;
  const double* future;    // [items][horizon][known columns]
  const double* days;      // [items][horizon], or one row for all
  size_t days_stride;      // 0 where one row serves all
  const int32_t* seasons;  // [items], or null for the model's own
  const double* log_unit;  // the model reads asinh(value / *log_unit). Or null
};

struct FrameOutputs {
  float* history;    // [rows][context][kHistoryFeatures]
  float* side;       // [rows][context][side_features]
  float* ahead;      // [rows][horizon][ahead_features]
  double* base;      // [rows][horizon]
  double* unit;      // [rows]
  double* widening;  // [rows]
};

struct Frame {
  size_t context, horizon, season;
  const Track* tracks;  // the past ones, then those known in advance
  size_t past_tracks, known_tracks, past_columns, known_columns;
  const double* cycle_days;
  size_t cycles;
  bool classical;

  size_t guides() const { return classical ? kGuides : kBasicGuides; }
  size_t regressions() const { return classical ? kRegressions : kSeasonalRegressions; }
  size_t side_features() const { return kTrackFeatures * (past_tracks + known_tracks); }
  // The guides, the calendar, the features of known tracks, and the regressions on those.
  size_t ahead_features() const {
    return guides() + 2 * cycles +
           (known_tracks ? kTrackFeatures * known_tracks + regressions() : 0);
  }

  void run(const Machine&, const FrameInputs&, const FrameOutputs&) const;
};

}  // namespace seqserve::forecast
