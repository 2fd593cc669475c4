// The filter bank of an INT8 graph. Responses are rounded to 16 bits, so that one instruction
// holds two steps to a threshold. The convolution stays in fp32, which takes no more instructions.
#pragma once

#include "tiles/firing.h"

namespace seqserve {
namespace {

constexpr size_t kPairedSteps = kAccumulators / kPanelVectors / 2 * 2;
constexpr size_t kFewestSteps = kPanelVectors == 1 ? 4 : 2;  // fewer would wait on their own sums
constexpr size_t kPairedBlock = 1000 / kPairedSteps * kPairedSteps;  // steps whose sums fit 16 bits
constexpr float kSilence = -1e9f;                                    // below every threshold
static_assert(kPairedSteps <= kFiringOverhang + 1 && kPairedBlock / 2 * kFinestRamp <= INT16_MAX);

// One vector of filters at one level.
struct Ramp {
  Shorts foot, top;
  Halves sum;  // of responses clamped to the ramp. It wraps around, but its excess over foot cannot
};

template <size_t steps>
SEQSERVE_INLINE void fire_pairs(const FilterPanel& panel, size_t first, size_t count, Ramp* ramps) {
  Floats responses[steps][kPanelVectors];
  each_cell<steps, kPanelVectors>([&](size_t t, size_t v) {
    responses[t][v] = t < count ? load(panel.bias + v * kLanes) : splat(kSilence);
  });
  respond(panel, first, responses);
  Shorts pairs[steps / 2][kPanelVectors];
  each_cell<steps / 2, kPanelVectors>([&](size_t pair, size_t v) {
    const Floats highest = splat(INT16_MAX);
    pairs[pair][v] =
        round_pair(min(responses[2 * pair][v], highest), min(responses[2 * pair + 1][v], highest));
  });
  for (Ramp* end = ramps + panel.levels * kPanelVectors; ramps < end; ramps += kPanelVectors) {
    each_cell<kPanelVectors, steps / 2>([&](size_t v, size_t pair) {
      const Shorts above = pairs[pair][v] > ramps[v].foot ? pairs[pair][v] : ramps[v].foot;
      ramps[v].sum += Halves(above < ramps[v].top ? above : ramps[v].top);
    });
  }
}

// The last `count` steps, in the shortest tile that holds them. Returns that tile's steps.
template <size_t steps>
SEQSERVE_INLINE size_t fire_rest(const FilterPanel& panel, size_t first, size_t count,
                                 Ramp* ramps) {
  if constexpr (steps > kFewestSteps) {
    if (count <= steps - 2) return fire_rest<steps - 2>(panel, first, count, ramps);
  }
  fire_pairs<steps>(panel, first, count, ramps);
  return steps;
}

SEQSERVE_FLAT void count_firing_int16(const FilterPanel& given, size_t length) {
  const FilterPanel panel = given;
  const size_t vectors = panel.levels * kPanelVectors;
  float* const totals = panel.scratch;
  Ramp* const ramps = reinterpret_cast<Ramp*>(totals + vectors * kLanes);
  for (size_t i = 0; i < vectors; ++i) {
    const Floats foot = load(panel.thresholds + i * kLanes), top = foot + panel.ramp;
    ramps[i] = {round_pair(foot, foot), round_pair(top, top), Halves{}};
    store(totals + i * kLanes, Floats{});
  }
  for (size_t first = 0; first < length;) {
    const size_t start = first, end = lesser(length, first + kPairedBlock);
    for (; first + kPairedSteps <= end; first += kPairedSteps) {
      fire_pairs<kPairedSteps>(panel, first, kPairedSteps, ramps);
    }
    if (first < end) first += fire_rest<kPairedSteps>(panel, first, end - first, ramps);
    for (size_t i = 0; i < vectors; ++i) {
      const Halves excess = ramps[i].sum - Halves(ramps[i].foot) * uint16_t((first - start) / 2);
      store(totals + i * kLanes, load(totals + i * kLanes) + to_floats(add_pair(excess)));
      ramps[i].sum = Halves{};
    }
  }
  write_rates(panel, totals, 1 / (panel.ramp * float(greater<size_t>(length, 1))));
}

}  // namespace
}  // namespace seqserve
