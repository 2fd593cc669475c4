// A filter bank's convolution and thresholds in one pass, with a step in each lane. So a filter
// costs only its weights that are not zero, whichever they are.
#pragma once

#include "tiles/parts.h"

namespace seqserve {
namespace {

constexpr size_t kFiringBlock = 64;        // steps that are summed apart, which limits rounding
constexpr size_t kPairSteps = 2 * kLanes;  // in one vector of 16-bit lanes
constexpr size_t kMostPairs = 6;
static_assert(kMostPairs * kPairSteps <= kFiringTile && kFiringTile * kFinestRamp <= UINT16_MAX);

// Gives each input of the filters a row of aligned vectors, for the steps from `first` on.
template <size_t vectors>
SEQSERVE_INLINE void unfold_tile(const FilterBank& bank, const FiredSeries& series, size_t first) {
  float* row = series.unfolded;
  for (size_t input = 0; input < bank.inputs; ++input, row += vectors * kLanes) {
    const float* x = series.values + series.offsets[input] + first;
    each_cell<1, vectors>([&](size_t, size_t v) { store(row + v * kLanes, load(x + v * kLanes)); });
  }
}

// Adds the convolution of some neighbours in one squad, from the filter `first` on.
template <size_t filters, size_t vectors>
SEQSERVE_INLINE void respond(const FilterBank& bank, const float* unfolded, size_t first,
                             Floats (&responses)[filters][vectors]) {
  const FilterTerm* term = bank.terms + bank.starts[first / kSquad] + first % kSquad;
  const FilterTerm* const end = bank.terms + bank.starts[first / kSquad + 1];
  do {
    each_cell<filters, vectors>([&](size_t f, size_t v) {
      const float* row = unfolded + term[f].input * (vectors * kLanes);
      responses[f][v] = fma(load(row + v * kLanes), splat(term[f].weight), responses[f][v]);
    });
  } while ((term += kSquad) < end);
}

SEQSERVE_INLINE void write_rates(const FilterBank& bank, const FiredSeries& series, float ramp) {
  const float share = 1 / (ramp * float(greater<size_t>(series.length, 1)));
  for (size_t level = 0; level < bank.levels; ++level) {
    const float* totals = series.totals + level * bank.stride;
    float* rates = series.rates + level * bank.filters;
    each_vector(bank.filters, [=](auto part) { part.write(rates, part.read(totals) * share); });
  }
}

// clamp(x, 0, 1) on the bits, which order as the floats do. That leaves the multipliers free.
SEQSERVE_INLINE Floats clamp_to_unit(Floats x) {
  const Ints zero = {}, one = Ints(splat(1)), positive = Ints(x) > zero ? Ints(x) : zero;
  return Floats(positive < one ? positive : one);
}

// Counts a block of floats, in the shortest tile that holds its `count` steps. They are summed with
// a filter in each lane, so that their order is the same on every set.
template <size_t steps>
SEQSERVE_FLAT void fire_block(const FilterBank& given, const FiredSeries& series, size_t first,
                              size_t count) {
  if constexpr (steps > 16) {
    if (count <= steps / 2) return fire_block<steps / 2>(given, series, first, count);
  }
  constexpr size_t vectors = steps / kLanes, filters = kFiringBlock / steps;
  const FilterBank bank = given;
  unfold_tile<vectors>(bank, series, first);
  Floats by_filter[kLanes][vectors], by_step[steps / 4][4];
  const float* rows[kLanes];
  for (size_t lane = 0; lane < kLanes; ++lane)
    rows[lane] = reinterpret_cast<const float*>(by_filter[lane]);
  for (size_t filter = 0; filter < bank.filters; filter += kLanes) {
    for (size_t lane = 0; lane < kLanes; lane += filters) {
      Floats responses[filters][vectors] = {};
      respond(bank, series.unfolded, filter + lane, responses);
      each_cell<filters, vectors>([&](size_t f, size_t v) {
        by_filter[lane + f][v] = responses[f][v] + bank.bias[filter + lane + f];
      });
    }
    for (size_t t = 0; t < count; t += 4) {
      Floats quad[4];
      each_cell<1, 4>([&](size_t, size_t i) { quad[i] = load_groups(rows + i, t); });
      transpose_groups(quad);
      each_cell<1, 4>([&](size_t, size_t i) { by_step[t / 4][i] = quad[i]; });
    }
    for (size_t at = filter; at < bank.levels * bank.stride; at += bank.stride) {
      const Floats threshold = load(bank.thresholds + at);
      const auto fired = [&](size_t quad, size_t i) {
        return clamp_to_unit(by_step[quad][i] - threshold);
      };
      Floats sum = {};
      size_t quad = 0;
      for (; quad < count / 4; ++quad) {
        sum += (fired(quad, 0) + fired(quad, 1)) + (fired(quad, 2) + fired(quad, 3));
      }
      for (size_t i = 0; i < count % 4; ++i) sum += fired(quad, i);
      store(series.totals + at, load(series.totals + at) + sum);
    }
  }
}

void count_firing(const FilterBank& bank, const FiredSeries& series) {
  for (size_t first = 0; first < series.length; first += kFiringBlock) {
    fire_block<kFiringBlock>(bank, series, first, lesser(kFiringBlock, series.length - first));
  }
  write_rates(bank, series, 1);
}

// Counts the steps from `first` on, in the shortest tile that holds `count` of them.
//
// Responses are rounded to 16 bits and clamped to each ramp. Their sum wraps around, but its excess
// over the ramp's foot cannot.
template <size_t pairs>
SEQSERVE_FLAT void fire_pairs(const FilterBank& given, const FiredSeries& series, size_t first,
                              size_t count) {
  if constexpr (pairs > 1) {
    if (count <= (pairs - 1) * kPairSteps)
      return fire_pairs<pairs - 1>(given, series, first, count);
  }
  constexpr size_t filters = pairs == 1 ? 4 : pairs <= 3 ? 2 : 1;  // enough sums in flight
  const FilterBank bank = given;
  const float* const unfolded = series.unfolded;
  float *const sums = series.sums, *const totals = series.totals;  // [levels][kLanes] vectors
  unfold_tile<2 * pairs>(bank, series, first);
  float ceilings[kPairSteps];  // of the last pair, whose padding must fall below every threshold
  for (size_t i = 0; i < kPairSteps; ++i) {
    ceilings[i] = (pairs - 1) * kPairSteps + i < count ? INT16_MAX : INT16_MIN;
  }
  for (size_t filter = 0; filter < bank.filters; filter += kLanes) {
    for (size_t lane = 0; lane < kLanes && filter + lane < bank.filters; lane += filters) {
      Floats responses[filters][2 * pairs];
      each_cell<filters, 2 * pairs>(
          [&](size_t f, size_t v) { responses[f][v] = splat(bank.bias[filter + lane + f]); });
      respond(bank, unfolded, filter + lane, responses);
      Shorts rounded[filters][pairs];
      each_cell<filters, pairs>([&](size_t f, size_t pair) {
        const auto capped = [&](size_t half) {
          const Floats top = pair + 1 < pairs ? splat(INT16_MAX) : load(ceilings + half * kLanes);
          return min(responses[f][2 * pair + half], top);
        };
        rounded[f][pair] = round_pair(capped(0), capped(1));
      });
      float* to = sums + lane * kLanes;
      for (size_t at = filter + lane; at < bank.levels * bank.stride; at += bank.stride) {
        each_cell<filters, 1>([&](size_t f, size_t) {
          const auto foot = Shorts(bank.feet[at + f] + Words{});
          const auto top = Shorts(bank.tops[at + f] + Words{});
          Halves sum = {};
          each_cell<1, pairs>([&](size_t, size_t pair) {
            const Shorts above = rounded[f][pair] > foot ? rounded[f][pair] : foot;
            sum += Halves(above < top ? above : top);
          });
          store(to + f * kLanes, Floats(sum));
        });
        to += kLanes * kLanes;
      }
    }
    const auto* level = reinterpret_cast<const Floats*>(sums);
    for (size_t at = filter; at < bank.levels * bank.stride; at += bank.stride, level += kLanes) {
      const Floats all =
          fold(level, [](Floats a, Floats b) { return Floats(Halves(a) + Halves(b)); });
      const auto excess =
          Words(Halves(all) - load<Halves>(bank.feet + at) * uint16_t(pairs * kLanes));
      store(totals + at, load(totals + at) + to_floats(Ints((excess & 0xffff) + (excess >> 16))));
    }
  }
}

void count_firing_int16(const FilterBank& bank, const FiredSeries& series) {
  const size_t cached = (size_t{28} << 10) / (bank.inputs * kPairSteps * sizeof(float));
  const size_t tile = greater<size_t>(2, lesser(cached, kMostPairs)) * kPairSteps;
  for (size_t first = 0; first < series.length; first += tile) {
    fire_pairs<kMostPairs>(bank, series, first, lesser(tile, series.length - first));
  }
  write_rates(bank, series, bank.ramp);
}

}  // namespace
}  // namespace seqserve
