// The methods' errors over rolling origins. The twin of `measure_errors` in graph/classical.py.
#pragma once

#include "classical/methods.h"

namespace seqserve::classical {

constexpr size_t kMethods = 3;  // Theta, damped smoothing and seasonal naive

// Working memory for one window after another.
class Backtest {
 public:
  const Arrays forecasts, errors;  // [kMethods][horizon], in the window's units

  Backtest(size_t most_steps, size_t horizon, size_t targets)
      : forecasts(kMethods, horizon),
        errors(kMethods, horizon),
        horizon_(horizon),
        wanted_(targets),
        methods_(most_steps, most_steps),
        filled_(1, most_steps),
        targets_(std::min(targets, most_steps) + 1) {}

  // The window has a value, and `season` is 1 to its size.
  void run(const Window& window, size_t season);

 private:
  // A recent step that is forecast from earlier origins.
  struct Target {
    size_t age;
    double actual, weight;
    // As the smoothers see it. The weight also makes up for what the seasonal index saw of it.
    double adjusted, adjusted_weight;
  };

  void choose_targets(const Window& window, size_t stride);
  Quad add_errors(const Window& window, const double* filled, const Lead& lead,
                  Quad (&sums)[kMethods]) const;

  const size_t horizon_, wanted_;  // of targets
  Methods methods_;
  const Arrays filled_;
  const ScratchArray<Target> targets_;
};

// The `seasons` input: [items or 1, channels or 1].
class Seasons {
 public:
  Seasons(const ort::Call& call, const Channels& in)
      : seasons_(call.input("seasons").expect({ort::kFree, ort::kFree})),
        item_stride_(broadcast_stride(seasons_, 0, in.items) * seasons_.sizes[1]),
        channel_stride_(broadcast_stride(seasons_, 1, in.channels)) {}

  // One that is longer than the window counts as 1.
  size_t of(size_t item, size_t channel, const Window& window) const {
    const int32_t season = seasons_.as<int32_t>()[item * item_stride_ + channel * channel_stride_];
    return season >= 1 && size_t(season) <= window.size ? season : 1;
  }

 private:
  const ort::Tensor seasons_;
  const size_t item_stride_, channel_stride_;
};

}  // namespace seqserve::classical
