// The seasonal naive forecast of one window, and the guides: simple alternatives to it.
#pragma once

#include "classical/methods.h"
#include "forecast/window.h"

namespace seqserve::forecast {

constexpr size_t kDecays = 3;  // profiles, each of which forgets old cycles at its own rate

// The order is that of stored weights. model_export/graph/guides.py describes each.
enum Guide : size_t {
  // Forecasts, as distances from the seasonal naive one.
  kLevel = 0,
  kShape = kLevel + kDecays,
  kLastValue = kShape + kDecays,
  kLastChange,
  kTrend,
  kRecentTrend,
  kWeeklyProfile,
  kWeeklyChange,
  // Constants that say how well the cycle, the last value and a trend explain the window.
  kCycleError,
  kStepError,
  kTrendShare,
  kCoverage,
  kBasicGuides,
  // Read only by a model with classical guides: three forecasts, then two constants.
  kTheta = kBasicGuides,
  kDamped,
  kMean,
  kRecentError,
  kZeroShare,
  kGuides
};

typedef float Four __attribute__((vector_size(16)));

// The features of each step of the horizon.
struct Steps {
  float* first;
  size_t stride;
  float* operator[](size_t h) const { return first + h * stride; }
};

// Working memory for one row after another.
class SeasonalWindow {
 public:
  SeasonalWindow(size_t context, size_t horizon, bool classical);

  void read(const double* values, size_t season);  // [context], with NaN

  // The seasonal naive forecast [horizon], and its mean error, in the user's units.
  void write_base(double* base) const;
  double unit() const { return spread_ * error_; }
  // The factor on the band, which follows the newest errors. It is 1 without classical guides.
  double widening() const { return std::sqrt(recent_error_); }
  // [context][3]: the value, its change over a season, and 1 if it is missing.
  void write_history(float* history) const;
  // The values in units of `unit`, less a constant: [context], with NaN.
  void write_target(double* target) const;
  // Each step's first kGuides or kBasicGuides features.
  void write_guides(Steps out) const;

 private:
  // A season may be longer than the context. Its phases that lie before the window share slot 0.
  size_t phases() const { return std::min(season_, context_); }
  size_t classical_season() const { return season_ <= window_.size ? season_ : 1; }
  void plan_season(size_t season);
  void find_cycle();
  void fit_classical(const double* values);
  void write_profiles(Steps out) const;
  void write_trends(Steps out) const;
  void write_weekly(Steps out) const;
  void write_constants(Steps out) const;
  void write_classical(Steps out) const;
  void limit_sizes(Steps out, size_t first, Four largest) const;

  const size_t context_, horizon_;
  const bool classical_;
  const ScratchArray<float> memory_;
  const ScratchArray<uint32_t> slots_;  // [horizon]: each step's place in `cycle_`
  const ScratchArray<Four> usual_;      // [1 + phases]: the profiles
  classical::Window window_;
  classical::Methods methods_;
  // [context]: `both_` is 1 where `change_` has two values. `deviation_` is from `cycle_`.
  float *x_, *seen_, *change_, *both_, *deviation_;
  float* fading_;  // [context]: each step's weight in `recent_error_`
  float* cycle_;   // [1 + phases]: the newest value at each phase
  size_t season_ = 0;
  double centre_ = 0, spread_ = 0;
  float last_ = 0, seen_steps_ = 0, pairs_ = 0, total_change_ = 0, total_error_ = 0, error_ = 1;
  float recent_error_ = 1;  // as a multiple of `error_`
  float zero_share_ = 0;
};

}  // namespace seqserve::forecast
