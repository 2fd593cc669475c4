#include "blocks/rates.h"

namespace seqserve {
namespace {

constexpr size_t kTaskResponses = size_t{1} << 16;  // fewer are not worth a thread

bool any_nonzero(const float* line) {
  return std::any_of(line, line + kPanel, [](float x) { return x != 0; });
}

}  // namespace

FiringRates::FiringRates(const Linear& filters, const float* thresholds, size_t levels, size_t ramp)
    : filters_(filters),
      levels_(levels),
      ramp_(ramp),
      channels_(filters.matrix.inputs / filters.taps) {
  const Matrix& matrix = filters.matrix;
  const auto* weights = static_cast<const float*>(matrix.weights);
  for (size_t first = 0; first < matrix.outputs; first += kPanel) {
    Panel& panel = panels_.emplace_back();
    panel.first_line = lines_.size();
    for (size_t input = 0; input < matrix.inputs; ++input, weights += kPanel) {
      if (any_nonzero(weights)) lines_.push_back({input / channels_, input % channels_, weights});
    }
    panel.lines = lines_.size() - panel.first_line;
    panel.biased = any_nonzero(matrix.bias + first);
    panel.thresholds.resize(levels * kPanel);
    for (size_t level = 0; level < levels; ++level) {
      std::copy_n(thresholds + level * matrix.outputs + first,
                  std::min(kPanel, matrix.outputs - first), &panel.thresholds[level * kPanel]);
    }
  }
}

void FiringRates::run(const Machine& machine, const Batch& batch, const float* x, float* y) const {
  const size_t width = filters_.matrix.outputs, channels = channels_;
  // Each channel becomes one row, between zeros. A dilation past the end reads only those.
  const size_t dilation = std::min(filters_.dilation, batch.tokens);
  const size_t reach = filters_.taps / 2 * dilation;
  const size_t stride = batch.tokens + 2 * reach + kFiringOverhang;
  const ScratchArray<FilterTap> taps(lines_.size());
  std::transform(lines_.begin(), lines_.end(), taps.data(), [=](const Line& line) {
    return FilterTap{line.channel * stride + line.tap * dilation, line.weights};
  });

  const auto count = ramp_ ? machine.isa.count_firing_int16 : machine.isa.count_firing;
  const size_t task = kTaskResponses / (batch.tokens * width + 1) + 1;
  machine.each_piece(batch.items, task, [&](size_t first_item, size_t items) {
    const ScratchArray<float> series(channels * stride), scratch(4 * levels_ * kPanel);
    for (size_t item = first_item; item < first_item + items; ++item) {
      const size_t length = batch.length(item);
      std::fill_n(series.data(), channels * stride, 0.f);
      for (size_t c = 0; c < channels; ++c) {
        const float* from = x + item * batch.tokens * channels + c;
        float* row = &series[c * stride + reach];
        for (size_t t = 0; t < length; ++t) row[t] = from[t * channels];
      }
      float* rates = y + item * levels_ * width;
      for (size_t first = 0; first < width; first += kPanel) {
        const Panel& panel = panels_[first / kPanel];
        count({series.data(), taps.data() + panel.first_line, panel.lines,
               filters_.matrix.bias + first, panel.biased, panel.thresholds.data(), levels_,
               float(ramp_), scratch.data(), rates + first, width, std::min(kPanel, width - first)},
              length);
      }
    }
  });
}

}  // namespace seqserve
