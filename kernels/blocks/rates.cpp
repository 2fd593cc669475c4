#include "blocks/rates.h"

#include <utility>

namespace seqserve {
namespace {

constexpr size_t kTaskResponses = size_t{1} << 16;  // fewer are not worth a thread

uint32_t repeat_in_halves(float whole) { return uint16_t(int(whole)) * 0x10001u; }

}  // namespace

FiringRates::FiringRates(const Linear& filters, const float* thresholds, size_t levels, size_t ramp)
    : filters_(filters),
      levels_(levels),
      ramp_(ramp),
      stride_(round_up(filters.matrix.outputs, kPanel)),
      thresholds_(levels * stride_) {
  const Matrix& matrix = filters.matrix;
  for (size_t filter = 0; filter < stride_; ++filter) {
    const float* weights = static_cast<const float*>(matrix.weights) +
                           filter / kPanel * kPanel * matrix.inputs + filter % kPanel;
    size_t row = starts_.back();
    terms_.resize(std::max(terms_.size(), row + kSquad));
    for (size_t input = 0; input < matrix.inputs; ++input) {
      if (weights[input * kPanel] == 0) continue;
      terms_.resize(std::max(terms_.size(), row + kSquad));
      terms_[row + filter % kSquad] = {uint32_t(input), weights[input * kPanel]};
      row += kSquad;
    }
    if (filter % kSquad == kSquad - 1) starts_.push_back(terms_.size());
  }
  for (size_t level = 0; level < levels; ++level) {
    std::copy_n(thresholds + level * matrix.outputs, matrix.outputs, &thresholds_[level * stride_]);
  }
  for (size_t i = 0; ramp && i < thresholds_.size(); ++i) {
    feet_.push_back(repeat_in_halves(thresholds_[i]));
    tops_.push_back(repeat_in_halves(thresholds_[i] + float(ramp)));
  }
}

void FiringRates::run(const Machine& machine, const Batch& batch, const float* x, float* y) const {
  const size_t width = filters_.matrix.outputs, inputs = filters_.matrix.inputs;
  const FilterBank bank = {width,
                           inputs,
                           levels_,
                           stride_,
                           terms_.data(),
                           starts_.data(),
                           filters_.matrix.bias,
                           thresholds_.data(),
                           feet_.data(),
                           tops_.data(),
                           float(ramp_)};
  // Each channel becomes one row, between zeros. A dilation past the end reads only those.
  const size_t channels = inputs / filters_.taps;
  const size_t dilation = std::min(filters_.dilation, batch.tokens);
  const size_t reach = filters_.taps / 2 * dilation;
  const size_t stride = batch.tokens + 2 * reach + kFiringOverhang;
  const ScratchArray<size_t> offsets(inputs);
  for (size_t tap = 0, *offset = offsets.data(); tap < filters_.taps; ++tap) {
    for (size_t c = 0; c < channels; ++c) *offset++ = c * stride + tap * dilation;
  }

  const auto count = ramp_ ? machine.isa.count_firing_int16 : machine.isa.count_firing;
  const size_t task = kTaskResponses / (batch.tokens * width + 1) + 1;
  machine.each_piece(batch.items, task, [&](size_t first_item, size_t items) {
    const ScratchArray<float> series(channels * stride), unfolded(inputs * kFiringTile);
    const ScratchArray<float> sums(levels_ * kPanel * kPanel), totals(levels_ * stride_);
    std::fill_n(series.data(), channels * stride, 0.f);
    for (size_t item = first_item, length = 0; item < first_item + items; ++item) {
      const size_t written = std::exchange(length, batch.length(item));
      for (size_t c = 0; c < channels; ++c) {
        const float* from = x + item * batch.tokens * channels + c;
        float* row = &series[c * stride + reach];
#pragma GCC unroll 4
        for (size_t t = 0; t < length; ++t) row[t] = from[t * channels];
        std::fill(row + length, row + std::max(length, written), 0.f);
      }
      std::fill_n(totals.data(), levels_ * stride_, 0.f);
      count(bank, {series.data(), offsets.data(), length, unfolded.data(), sums.data(),
                   totals.data(), y + item * levels_ * width});
    }
  });
}

}  // namespace seqserve
