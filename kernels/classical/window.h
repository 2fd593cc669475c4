// The newest steps of each channel, as the classical operators read them.
#pragma once

#include "classical/quads.h"
#include "ort/node.h"

namespace seqserve::classical {

// One channel back to its first known step, divided by its range so that no square overflows.
// Arrays over a window go by age, with the newest step first.
class Window {
  const Arrays memory_;

 public:
  double *const x = memory_[0], *const known = memory_[1];  // 0 where unknown, and after `size`
  size_t size = 0;
  double count = 0, unit = 1;
  double low = 0, high = 0;  // of x

  explicit Window(size_t most_steps) : memory_(2, most_steps) {}

  void read(const double* oldest, size_t steps, size_t stride) {
    for (; steps && !std::isfinite(*oldest); --steps) oldest += stride;
    Quad counts = {}, lows = splat(steps ? *oldest : 0), highs = lows;
    for (size_t age = 0; age < steps; age += 4) {
      const double* newest = oldest + (steps - 1 - age) * stride;
      const Quad values = gather(newest, -ptrdiff_t(stride), steps - age, NAN);
      const Mask finite = abs(values) < HUGE_VAL;
      const Quad filled = finite ? values : splat(*oldest);
      store(x + age, where(finite, values)), store(known + age, where(finite, kOnes));
      counts += where(finite, kOnes), lows = min(lows, filled), highs = max(highs, filled);
    }
    size = steps, count = total(counts), low = least(lows), high = -least(-highs);
    unit = high > low ? high - low : 1;
    low /= unit, high /= unit;
    for (size_t age = 0; age < size; age += 4) store(x + age, load(x + age) / unit);
    store(x + round_up(size, 4), kZeros), store(known + round_up(size, 4), kZeros);
  }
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

  size_t length(size_t item) const { return std::min(batch_.length(item), window_); }
  size_t most_steps() const { return std::min(batch_.tokens, window_); }

  // Calls visit(first, count) on pieces of the rows, in any order. A row is an item's channel.
  template <class Visit>
  void each_piece(const Visit& visit) const {
    machine_.each_piece(items * channels, 32, visit);
  }

  void read(size_t item, size_t channel, Window& window) const {
    window.read(oldest(item, channel), length(item), channels);
  }

  // Whether any step in the window is below zero.
  bool any_negative(size_t item, size_t channel) const {
    const double* first = oldest(item, channel);
    Mask found = {};
    for (size_t t = 0, steps = length(item); t < steps; t += 4) {
      found |= gather(first + t * channels, channels, steps - t) < 0;
    }
    return any(found);
  }

  const double* oldest(size_t item, size_t channel) const {
    const size_t step = batch_.length(item) - length(item);
    return values_.as<double>() + (item * batch_.tokens + step) * channels + channel;
  }

 private:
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
