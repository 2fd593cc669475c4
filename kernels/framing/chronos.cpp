// The operators around Chronos. model_export/graph/chronos.py has their bodies.
#include "classical/quads.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

constexpr double kFlatScale = 1e-5, kLargestScaled = 1e30;

struct Scaling {
  double centre, scale;
};

// The mean and standard deviation of the known values. With none, values stay as they are.
Scaling fit_scaling(const double* values, size_t stride, size_t steps) {
  double first = 0, sum = 0, squares = 0;
  size_t count = 0;
  for (size_t t = 0; t < steps; ++t) {
    const double value = values[t * stride];
    if (std::isnan(value)) continue;
    if (!count++) first = value;
    sum += value - first;  // so that a flat history's mean is exact
  }
  if (!count) return {0, 1};
  const double centre = first + sum / double(count);
  for (size_t t = 0; t < steps; ++t) {
    const double value = values[t * stride];
    if (!std::isnan(value)) squares += (value - centre) * (value - centre);
  }
  const double scale = std::sqrt(squares / double(count));
  return {centre, scale == 0 ? kFlatScale : scale};
}

// Chronos-2's known future, [items][steps][channels]. Without one, all `steps` are unknown.
struct Future {
  const double* values = nullptr;
  size_t steps;

  Future(const Call& call, size_t items, size_t channels, size_t horizon) : steps(horizon) {
    const Tensor future = call.input("future");
    if (!future.sizes[0]) return;  // absent, or the graph's empty default
    values = future.expect({items, kFree, channels}).as<double>();
    steps = future.sizes[1];
    if (!steps) fail("future has no steps");
  }
};

// A token holds each step's time (Chronos-2 only), then its scaled value, then 1 if it is known.
struct Patcher {
  size_t context, patch, horizon, time_scale;
  bool arcsinh;

  size_t features() const { return patch * (time_scale ? 3 : 2); }
  size_t patches(size_t steps) const { return (steps + patch - 1) / patch; }

  // Writes `steps` values into one row's tokens, from the step `start` on.
  SEQSERVE_WIDE void write_values(const double* values, size_t stride, size_t steps,
                                  Scaling scaling, size_t start, float* tokens,
                                  bool* observed) const {
    const ScratchArray<double> scaled(steps + 3);
    for (size_t t = 0; t < steps; t += 4) {
      const Quad x =
          (gather(values + t * stride, stride, steps - t) - scaling.centre) / scaling.scale;
      const Quad limited = clamp(x, -kLargestScaled, kLargestScaled);
      store(&scaled[t], arcsinh ? asinh(limited) : limited);
    }
    for (size_t t = 0, token = start / patch, place = start % patch; t < steps;
         ++token, place = 0) {
      float* slots = tokens + (token + 1) * features() - 2 * patch;
      bool seen = false;
      for (; place < patch && t < steps; ++place, ++t) {
        if (std::isnan(values[t * stride])) continue;
        slots[place] = float(scaled[t]), slots[patch + place] = 1, seen = true;
      }
      observed[token] |= seen;
    }
  }

  // Time 0 is the first step of the future. The separator has that patch's times too.
  void write_times(const float* times, size_t past, size_t length, float* tokens) const {
    for (size_t token = 0; token < length; ++token) {
      const ptrdiff_t place = ptrdiff_t(token) - ptrdiff_t(past + (token > past));
      std::copy_n(times + place * ptrdiff_t(patch), patch, tokens + token * features());
    }
  }

  void operator()(const Call& call) const {
    const Tensor values = call.input("values").expect({kFree, kFree, kFree});
    const Batch batch = call.batch(values.sizes[0], values.sizes[1]);
    const size_t channels = values.sizes[2], rows = batch.items * channels;
    const Future future(call, batch.items, channels, horizon);
    size_t longest = 0;
    for (size_t item = 0; item < batch.items; ++item)
      longest = std::max(longest, batch.length(item));
    const size_t ahead = patches(future.steps);
    const size_t width = patches(std::min(longest, context)) + 1 + ahead;

    float* tokens = call.output<float>(0, {rows, width, features()});
    bool* observed = call.output<bool>(1, {rows, width});
    int32_t* lengths = call.output<int32_t>(2, {rows});
    int32_t* separators = call.output<int32_t>(3, {rows});
    int32_t* groups = call.output<int32_t>(4, {rows});
    int32_t* queries = call.output<int32_t>(5, {rows, ahead});
    double* scalings = call.output<double>(6, {batch.items, channels, 2});
    const size_t before = (width - 1 - ahead) * patch;  // steps, to the longest history's start
    const ScratchArray<float> times(width * patch);
    for (size_t t = 0; time_scale && t < width * patch; ++t) {
      times[t] = float((double(t) - double(before)) / double(time_scale));
    }
    call.machine.each(rows, [&](size_t row) {
      const size_t item = row / channels, channel = row % channels;
      const size_t steps = std::min(batch.length(item), context);
      const size_t first = item * batch.tokens + batch.length(item) - steps;
      const double* history = values.as<double>() + first * channels + channel;
      const Scaling scaling = fit_scaling(history, channels, steps);
      scalings[2 * row] = scaling.centre;
      scalings[2 * row + 1] = scaling.scale;

      const size_t past = patches(steps), length = past + 1 + ahead;
      lengths[row] = int32_t(length);
      separators[row] = int32_t(past);
      groups[row] = int32_t(item);
      for (size_t i = 0; i < ahead; ++i) queries[row * ahead + i] = int32_t(past + 1 + i);

      float* own = tokens + row * width * features();
      bool* seen = observed + row * width;
      std::fill_n(own, width * features(), 0.f);
      for (size_t token = 0; token < width; ++token) seen[token] = token >= past && token < length;
      if (time_scale) write_times(&times[before], past, length, own);
      write_values(history, channels, steps, scaling, past * patch - steps, own, seen);
      if (future.values) {
        const double* known = future.values + item * future.steps * channels + channel;
        write_values(known, channels, future.steps, scaling, (past + 1) * patch, own, seen);
      }
    });
  }
};

Kernel chronos_patches(const Node& node) {
  return Patcher{node.count("context"), node.count("patch"), node.count("horizon", 0),
                 node.count("time_scale", 0), node.flag("arcsinh")};
}

struct Unscaler {
  size_t levels, horizon;
  bool arcsinh;

  // One channel, from x [tokens][levels][patch] to [levels][steps][channels].
  SEQSERVE_WIDE void write_row(const float* x, size_t patch, Scaling scaling, size_t steps,
                               size_t channels, double* sorted, double* paths) const {
    const ScratchArray<Quad> lines(levels);
    for (size_t t = 0, count; t < steps; t += count) {
      count = std::min({size_t{4}, steps - t, patch - t % patch});
      const float* scaled = x + t / patch * levels * patch + t % patch;
      const auto write = [&](double* out) {
        for (size_t level = 0; level < levels; ++level) {
          scatter(out + (level * steps + t) * channels, channels, count, lines[level]);
        }
      };
      for (size_t level = 0; level < levels; ++level) {
        const Quad value = gather(scaled + level * patch, 1, count);
        lines[level] = (arcsinh ? sinh(value) : value) * scaling.scale + scaling.centre;
      }
      write(paths);
      // Insertion sort: quantiles are nearly in order already, and a NaN cannot lead it astray.
      for (size_t i = 1; i < levels; ++i) {
        for (size_t j = i; j && any(lines[j] < lines[j - 1]); --j) {
          const Quad a = lines[j - 1], b = lines[j];
          lines[j - 1] = b < a ? b : a, lines[j] = b < a ? a : b;
        }
      }
      write(sorted);
    }
  }

  void operator()(const Call& call) const {
    const Tensor scalings = call.input("scaling").expect({kFree, kFree, 2});
    const size_t items = scalings.sizes[0], channels = scalings.sizes[1];
    const Tensor x = call.input("x").expect({items * channels, kFree, kFree});
    const size_t tokens = x.sizes[1], patch = x.sizes[2] / levels;
    const size_t steps = Future(call, items, channels, horizon).steps;
    if (x.sizes[2] % levels || tokens * patch < steps) fail("x does not cover the horizon");

    double* sorted = call.output<double>(0, {items, levels, steps, channels});
    double* paths = call.output<double>(1, {items, levels, steps, channels});
    call.machine.each(items * channels, [&](size_t row) {
      const Scaling scaling = {scalings.as<double>()[2 * row], scalings.as<double>()[2 * row + 1]};
      const size_t at = row / channels * levels * steps * channels + row % channels;
      write_row(x.as<float>() + row * tokens * levels * patch, patch, scaling, steps, channels,
                sorted + at, paths + at);
    });
  }
};

Kernel chronos_quantiles(const Node& node) {
  return Unscaler{node.count("levels"), node.count("horizon"), node.flag("arcsinh")};
}

const Register registered({
    {"ChronosPatchesV1",
     {{"values", kDouble}, {"lengths", kInt32}, {"future", kDouble, kOptional}},
     chronos_patches,
     {kFloat, kBool, kInt32, kInt32, kInt32, kInt32, kDouble}},
    {"ChronosQuantilesV1",
     {{"x", kFloat}, {"scaling", kDouble}, {"future", kDouble, kOptional}},
     chronos_quantiles,
     {kDouble, kDouble}},
});

}  // namespace
}  // namespace seqserve::ort
