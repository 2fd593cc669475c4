// The newest steps of each channel, as the classical operators read them.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "ort/node.h"

namespace seqserve::classical {

using Doubles = std::vector<double>;

// a / b, or 0 where there is nothing to divide by.
inline double ratio(double a, double b) { return b > 0 ? a / b : 0; }

// One channel from its first known step on, divided by its range so that no square overflows.
struct Window {
  Doubles x;      // 0 where unknown
  Doubles known;  // 1 or 0
  double count = 0, unit = 1;
  double low = 0, high = 0;  // of x

  Window(const double* first, size_t steps, size_t stride) {
    for (; steps && !std::isfinite(*first); --steps) first += stride;
    x.resize(steps), known.resize(steps);
    if (steps) low = high = *first;
    for (size_t t = 0; t < steps; ++t) {
      const double value = first[t * stride];
      if (!std::isfinite(value)) continue;
      x[t] = value, known[t] = 1, ++count;
      low = std::min(low, value), high = std::max(high, value);
    }
    if (high > low) unit = high - low;
    for (double& value : x) value /= unit;
    low /= unit, high /= unit;
  }

  size_t size() const { return x.size(); }
};

// The `values` and `lengths` inputs.
class Channels {
 public:
  Channels(const ort::Call& call, size_t window)
      : values_(call.input("values").expect({ort::kFree, ort::kFree, ort::kFree})),
        batch_(call.batch(values_.sizes[0], values_.sizes[1])),
        machine_(call.machine),
        window_(window),
        items(values_.sizes[0]),
        channels(values_.sizes[2]) {}

  // Calls visit(item, channel, window) on each, in any order.
  template <class Visit>
  void each(const Visit& visit) const {
    machine_.each_piece(items * channels, 16, [&](size_t first, size_t count) {
      for (size_t row = first; row < first + count; ++row) {
        const size_t item = row / channels, channel = row % channels;
        const size_t length = batch_.length(item), kept = std::min(length, window_);
        visit(item, channel, Window(at(item, length - kept, channel), kept, channels));
      }
    });
  }

  // Whether any step in the window is below zero.
  bool any_negative(size_t item, size_t channel) const {
    const size_t length = batch_.length(item);
    for (size_t t = length - std::min(length, window_); t < length; ++t) {
      if (*at(item, t, channel) < 0) return true;
    }
    return false;
  }

 private:
  const double* at(size_t item, size_t step, size_t channel) const {
    return values_.as<double>() + (item * batch_.tokens + step) * channels + channel;
  }

  const ort::Tensor values_;
  const Batch batch_;
  const Machine& machine_;
  const size_t window_;

 public:
  const size_t items, channels;
};

// The step between the entries of an axis that has either `size` of them or one for all.
inline size_t broadcast_stride(const ort::Tensor& tensor, size_t axis, size_t size) {
  if (tensor.sizes[axis] != 1 && tensor.sizes[axis] != size) {
    ort::fail(std::string(tensor.name) + " has " + std::to_string(tensor.sizes[axis]) +
              " entries along an axis that must have 1 or " + std::to_string(size));
  }
  return tensor.sizes[axis] != 1;
}

}  // namespace seqserve::classical
