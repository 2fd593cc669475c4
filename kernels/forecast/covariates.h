// Covariates as features of each step, and regressions of the target on those known in advance.
#pragma once

#include "forecast/window.h"

namespace seqserve::forecast {

constexpr size_t kTrackFeatures = 3;  // the z-score, the value scaled by its own past, a hole
constexpr size_t kSeasonalRegressions = 2, kRegressions = 4;  // features of each step

// One track: a numeric column as z-scores, or 1 where a column holds one category.
struct Track {
  double column, mean, deviation;
  double category;  // -1 for a number, and -2 for one on a log scale

  // Replaces raw values. NaN stays.
  void encode(double* values, size_t steps) const;
};

// Writes the features of `width` tracks, each [stride] long, whose first `context` steps are past.
// past is [context][past_stride]; ahead is [horizon][ahead_stride], and horizon may be 0.
void write_features(const double* tracks, size_t width, size_t stride, size_t context,
                    size_t horizon, float* past, size_t past_stride, float* ahead,
                    size_t ahead_stride);

// The target's coming surprises, fitted to those of the known tracks on the window's own past.
// A surprise is first the change over a season, then the distance from the mean profile.
// `with_level` adds the distance from the mean, and the recent mean of what that fit leaves over.
class Regressions {
 public:
  Regressions(size_t width, size_t context, size_t horizon, bool with_level);

  void read(const double* tracks, size_t season);  // [width][context + horizon], with NaN
  // target is [context], with NaN. out is [horizon][stride], of which each step's first two or
  // four.
  void write(const double* target, float* out, size_t stride) const;

 private:
  void surprises(const double* x, size_t steps, double* out, size_t stride) const;
  double leftover(const double* target, const double* effect, const double* slopes) const;

  const size_t width_, context_, horizon_, kinds_;
  const ScratchArray<double> causes_;  // [kinds][width][context + horizon]
  size_t season_ = 1;
};

}  // namespace seqserve::forecast
