// A filter bank's convolution and thresholds in one pass, with a filter in each lane. Responses
// never leave the registers.
#pragma once

#include "tiles/parts.h"

namespace seqserve {
namespace {

constexpr size_t kPanelVectors = kPanel / kLanes;
constexpr size_t kFiringSteps = kPanelVectors == 1 ? 8 : 4;
constexpr size_t kFiringBlock = 64;  // steps that are summed apart, which limits rounding
static_assert(kFiringSteps <= kFiringOverhang + 1);

// clamp(x, 0, 1) on the bits, which order as the floats do. That leaves the multipliers free.
SEQSERVE_INLINE Floats clamp_to_unit(Floats x) {
  const Ints zero = {}, one = Ints(splat(1)), positive = Ints(x) > zero ? Ints(x) : zero;
  return Floats(positive < one ? positive : one);
}

// Adds the convolution at the steps from `first` on.
template <size_t steps>
SEQSERVE_INLINE void respond(const FilterPanel& panel, size_t first,
                             Floats (&responses)[steps][kPanelVectors]) {
  const float* series = panel.series + first;
  for (const FilterTap *tap = panel.taps, *end = tap + panel.tap_count; tap < end; ++tap) {
    const float* x = series + tap->offset;
    each_cell<steps, kPanelVectors>([&](size_t t, size_t v) {
      responses[t][v] = fma(splat(x[t]), load(tap->weights + v * kLanes), responses[t][v]);
    });
  }
}

// `totals` is [levels][kPanel].
SEQSERVE_INLINE void write_rates(const FilterPanel& panel, const float* totals, float share) {
  for (size_t level = 0; level < panel.levels; ++level) {
    each_vector(panel.filters, [&](auto part) {
      part.write(panel.rates + level * panel.stride, part.read(totals + level * kPanel) * share);
    });
  }
}

// Adds `count` steps from `first` on to sums[level]: in fours, then one by one.
SEQSERVE_INLINE void fire_tile(const FilterPanel& panel, size_t first, size_t count, float* sums) {
  Floats responses[kFiringSteps][kPanelVectors] = {};
  respond(panel, first, responses);
  if (panel.biased) {
    each_cell<kFiringSteps, kPanelVectors>(
        [&](size_t t, size_t v) { responses[t][v] += load(panel.bias + v * kLanes); });
  }
  for (size_t level = 0; level < panel.levels * kPanel; level += kPanel) {
    each_cell<kFiringSteps / 4, kPanelVectors>([&](size_t quad, size_t v) {
      const size_t at = level + v * kLanes, t = 4 * quad;
      const Floats threshold = load(panel.thresholds + at);
      const auto fired = [&](size_t i) { return clamp_to_unit(responses[t + i][v] - threshold); };
      Floats sum = load(sums + at);
      if (t + 4 <= count) {
        sum += (fired(0) + fired(1)) + (fired(2) + fired(3));
      } else {
        if (t < count) sum += fired(0);
        if (t + 1 < count) sum += fired(1);
        if (t + 2 < count) sum += fired(2);
      }
      store(sums + at, sum);
    });
  }
}

SEQSERVE_FLAT void count_firing(const FilterPanel& given, size_t length) {
  const FilterPanel panel = given;
  const size_t size = panel.levels * kPanel;
  float *const totals = panel.scratch, *const sums = totals + size;
  for (size_t at = 0; at < 2 * size; at += kLanes) store(totals + at, Floats{});
  for (size_t first = 0; first < length;) {
    const size_t end = lesser(length, first + kFiringBlock);
    for (; first + kFiringSteps <= end; first += kFiringSteps) {
      fire_tile(panel, first, kFiringSteps, sums);
    }
    if (first < end) fire_tile(panel, first, end - first, sums);
    first = end;
    for (size_t at = 0; at < size; at += kLanes) {
      store(totals + at, load(totals + at) + load(sums + at));
      store(sums + at, Floats{});
    }
  }
  write_rates(panel, totals, 1 / float(greater<size_t>(length, 1)));
}

}  // namespace
}  // namespace seqserve
