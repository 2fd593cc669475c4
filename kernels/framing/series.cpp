// The operators around a series classifier. model_export/graph/framing.py has their bodies.
#include <cmath>

#include "ort/operators.h"

namespace seqserve::ort {
namespace {

constexpr double kQuiet = 0.5, kLoud = 2, kSlope = 0.25, kSilent = 1e-7, kLoudest = 1e300;
constexpr double kFarthestLevel = 20;
constexpr size_t kValuesWorthThreads = size_t{1} << 15;

// Copies one channel to `filled`, with straight lines over its gaps and flat ones at its ends.
void fill_gaps(const double* values, size_t stride, size_t steps, double fallback, double* filled) {
  size_t gap = 0;  // the first step after the last known one
  for (size_t t = 0; t < steps; ++t) {
    const double value = values[t * stride];
    if (std::isnan(value)) continue;
    if (gap == 0) {
      std::fill(filled, filled + t, value);
    } else if (gap < t) {
      const double before = filled[gap - 1], slope = (value - before) / double(t - gap + 1);
      for (size_t i = gap; i < t; ++i) filled[i] = slope * double(i - gap + 1) + before;
    }
    filled[t] = value;
    gap = t + 1;
  }
  std::fill(filled + gap, filled + steps, gap ? filled[gap - 1] : fallback);
}

// Sums distances from the first value, so that a flat channel's mean is exact.
double mean_of(const double* x, size_t steps) {
  double sum = 0;
  for (size_t t = 0; t < steps; ++t) sum += x[t] - x[0];
  return x[0] + sum / double(steps);
}

double deviation_of(const double* x, size_t steps, double mean) {
  double sum = 0;
  for (size_t t = 0; t < steps; ++t) sum += (x[t] - mean) * (x[t] - mean);
  return std::sqrt(sum / double(steps));
}

// Divides by the largest first, so that no square overflows.
double root_mean_square(const double* x, size_t count) {
  const double largest = std::max(*std::max_element(x, x + count), kSilent);
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += (x[i] / largest) * (x[i] / largest);
  return largest * std::sqrt(sum / double(count));
}

// The factor for an item whose amplitude is `size` times the usual one.
double gain_for(double size) {
  size = std::clamp(size, kSilent, kLoudest);
  if (size > kLoud) return kLoud * (1 + kSlope * std::log(size / kLoud)) / size;
  if (size < kQuiet) return kQuiet / (1 - kSlope * std::log(size / kQuiet)) / size;
  return 1;
}

struct Statistics {
  size_t channels;
  const double *mean, *std, *amplitude;
};

// One item. `values`, `reference` and `scaled` are [steps][channels], with at least one step.
void scale_item(const Statistics& usual, const double* values, const double* reference,
                size_t steps, float* scaled, double* levels) {
  const size_t channels = usual.channels;
  const ScratchArray<double> filled(channels * steps), centres(channels), sizes(channels);
  for (size_t c = 0; c < channels; ++c) {
    double* channel = &filled[c * steps];
    fill_gaps(reference + c, channels, steps, usual.mean[c], channel);
    centres[c] = mean_of(channel, steps);
    sizes[c] = deviation_of(channel, steps, centres[c]) / usual.amplitude[c];
    if (values != reference) fill_gaps(values + c, channels, steps, usual.mean[c], channel);
  }
  const double gain = gain_for(root_mean_square(sizes.data(), channels));
  for (size_t c = 0; c < channels; ++c) {
    const double centre = centres[c], factor = gain / usual.amplitude[c];
    const double level = (centre - usual.mean[c]) / usual.std[c];
    levels[c] = std::clamp(level, -kFarthestLevel, kFarthestLevel);
    for (size_t t = 0; t < steps; ++t) {
      scaled[t * channels + c] = float((filled[c * steps + t] - centre) * factor + levels[c]);
    }
  }
}

void scale_series(const Call& call) {
  const Tensor statistics = call.input("statistics").expect({3, kFree});
  const size_t channels = statistics.sizes[1];
  if (!channels) fail("statistics is empty");
  const double* terms = statistics.as<double>();
  const Statistics usual = {channels, terms, terms + channels, terms + 2 * channels};

  const Tensor values = call.input("values").expect({kFree, kFree, channels});
  const Batch batch = call.batch(values.sizes[0], values.sizes[1]);
  Tensor reference = call.input("reference");
  if (!reference.sizes[0]) reference = values;  // absent, or the graph's empty default
  reference.expect({batch.items, batch.tokens, channels});

  float* scaled = call.output<float>(0, {batch.items, batch.tokens, channels});
  double* levels = call.output<double>(1, {batch.items, channels});
  batch.clear_padding(scaled, channels);
  std::fill_n(levels, batch.items * channels, 0.0);
  const size_t size = batch.tokens * channels;
  call.machine.alone_unless(batch.items * size > kValuesWorthThreads)
      .each(batch.items, [&](size_t i) {
        if (!batch.length(i)) return;
        scale_item(usual, values.as<double>() + i * size, reference.as<double>() + i * size,
                   batch.length(i), scaled + i * size, levels + i * channels);
      });
}

void probabilities(const Call& call) {
  const Tensor logits = call.input("logits").expect({kFree, kFree});
  const double temperature = *call.input("temperature").expect({}).as<double>();
  const size_t items = logits.sizes[0], classes = logits.sizes[1];
  double* y = call.output<double>(0, {items, classes});
  for (size_t item = 0; classes && item < items; ++item, y += classes) {
    const float* x = logits.as<float>() + item * classes;
    const double top = *std::max_element(x, x + classes);
    double total = 0;
    for (size_t i = 0; i < classes; ++i) {
      y[i] = std::exp((x[i] - top) / temperature);
      total += y[i];
    }
    for (size_t i = 0; i < classes; ++i) y[i] /= total;
  }
}

const Register registered({
    {"ScaleSeriesV1",
     {{"values", kDouble},
      {"lengths", kInt32},
      {"reference", kDouble, kOptional},
      {"statistics", kDouble}},
     [](const Node&) -> Kernel { return scale_series; },
     {kFloat, kDouble}},
    {"ProbabilitiesV1",
     {{"logits", kFloat}, {"temperature", kDouble}},
     [](const Node&) -> Kernel { return probabilities; },
     {kDouble}},
});

}  // namespace
}  // namespace seqserve::ort
