// Quantizes rows to bytes. Each row gets 256 levels from its lowest value to its highest, with zero
// exactly on one. The common steps before it, a bare norm or an activation, share its two passes.
#pragma once

#include "tiles/rows.h"

namespace seqserve {
namespace {

// The levels of one strip: a row in each lane.
struct Grid {
  Floats step;
  float inverse[kLanes], zero[kLanes];

  // low <= 0 <= high
  SEQSERVE_INLINE Grid(Floats low, Floats high)
      : step(max(splat(1e-30f), (high - low) * (1.f / 255))) {
    const Floats factor = 1 / step;
    store(inverse, factor);
    store(zero, ((0x1p23f - low * factor) - 0x1p23f) + kLowestLevel);
  }

  // Writes the levels of row r, whose values are value(part).
  template <class Value>
  SEQSERVE_INLINE void round(size_t r, uint8_t* to, size_t width, Value value) const {
    const Floats factor = splat(inverse[r]), offset = splat(zero[r]);
    each_four(width, [&](auto... part) {
      const Floats levels[] = {fma(value(part), factor, offset)...};
      store_levels(to, levels);
      to += 4 * kLanes;
    });
  }

  SEQSERVE_INLINE void describe(const Levels& out, size_t rows) const {
    store_some(out.step, step, rows), store_some(out.zero, load(zero), rows);
  }
};

// Calls visit(in, out, rows) on strips of at most one vector's lanes.
template <class In, class Visit>
SEQSERVE_INLINE void each_strip(In in, Levels out, size_t rows, Visit visit) {
  for (size_t r = 0; r < rows; r += kLanes)
    visit(in.from(r), out.from(r), lesser(kLanes, rows - r));
}

// A row's values are first(row, part) in the first pass, and again(row, part) in the second.
template <class In, class First, class Again>
SEQSERVE_FLAT void quantize_each_row(In all, Levels levels, size_t total, size_t width, First first,
                                     Again again) {
  each_strip(all, levels, total, [=](In in, Levels out, size_t rows) {
    Floats lows[kLanes], highs[kLanes];
    for (size_t r = rows; r < kLanes; ++r) lows[r] = highs[r] = Floats{};
    for (size_t r = 0; r < rows; ++r) {
      Floats low = {}, high = {};
      each_four(width, [&, row = in[r]](auto... part) {
        const Floats x[] = {first(row, part)...};
        low = min(low, combine_four(x, kMin)), high = max(high, combine_four(x, kMax));
      });
      lows[r] = low, highs[r] = high;
    }
    const Grid grid(fold(lows, kMin), fold(highs, kMax));
    for (size_t r = 0; r < rows; ++r) {
      grid.round(r, out.data + r * out.stride, width,
                 [&, row = in[r]](auto part) { return again(row, part); });
    }
    grid.describe(out, rows);
  });
}

constexpr auto kRead = [](const float* row, auto part) { return part.read(row); };

void quantize(ConstRows in, const float* smoothing, Levels out, size_t rows, size_t width) {
  if (!smoothing) return quantize_each_row(in, out, rows, width, kRead, kRead);
  const auto smoothed = [=](const float* row, auto part) {
    return part.read(row) * part.read(smoothing);
  };
  quantize_each_row(in, out, rows, width, smoothed, smoothed);
}

void quantize_activated(Activation activation, Rows x, const float* smoothing, Levels out,
                        size_t rows, size_t width) {
  if (!smoothing && activation == Activation::kRelu) {
    const auto relu = [](const float* row, auto part) { return max(splat(0), part.read(row)); };
    quantize_each_row(x, out, rows, width, relu, relu);
  } else if (activation == Activation::kRelu) {
    const auto relu = [=](const float* row, auto part) {
      return max(splat(0), part.read(row)) * part.read(smoothing);
    };
    quantize_each_row(x, out, rows, width, relu, relu);
  } else if (!smoothing &&
             (activation == Activation::kGelu || activation == Activation::kGeluTanh)) {
    const auto keep_gelu = [](float* row, auto part) {
      const Floats y = fast_gelu(part.read(row));
      part.write(row, y);
      return y;
    };
    quantize_each_row(x, out, rows, width, keep_gelu, kRead);
  } else {
    activate(activation, true, x, {}, rows, width);
    quantize(x, smoothing, out, rows, width);
  }
}

// Without gain and shift, a norm only moves the zero and changes the step.
SEQSERVE_FLAT void quantize_normalized(const Norm& layer, ConstRows all, Levels levels,
                                       size_t total) {
  const size_t width = layer.width;
  const float share = 1 / float(width), mean_share = layer.rms ? 0 : share, epsilon = layer.epsilon;
  each_strip(all, levels, total, [=](ConstRows in, Levels out, size_t rows) {
    Floats sums[kLanes], lows[kLanes], highs[kLanes];
    for (size_t r = rows; r < kLanes; ++r) sums[r] = lows[r] = highs[r] = Floats{};
    for (size_t r = 0; r < rows; ++r) {
      Floats sum = {}, low = splat(kInfinity), high = -low;
      each_four(width, [&, row = in[r]](auto... part) {
        const Floats x[] = {part.read(row)...}, real[] = {part.read(row, row[0])...};
        sum += combine_four(x, kAdd);
        low = min(low, combine_four(real, kMin)), high = max(high, combine_four(real, kMax));
      });
      sums[r] = sum, lows[r] = low, highs[r] = high;
    }
    const Floats mean = fold(sums, kAdd) * mean_share;
    Grid grid(min(splat(0), fold(lows, kMin) - mean), max(splat(0), fold(highs, kMax) - mean));
    float means[kLanes];
    store(means, mean);
    for (size_t r = 0; r < rows; ++r) {
      Floats power = {};
      grid.round(r, out.data + r * out.stride, width,
                 [&, row = in[r], centre = means[r]](auto part) {
                   const Floats centred = part.read(row, centre) - centre;
                   power = fma(centred, centred, power);
                   return centred;
                 });
      sums[r] = power;
    }
    grid.step /= sqrt(fold(sums, kAdd) * share + epsilon);
    grid.describe(out, rows);
  });
}

}  // namespace
}  // namespace seqserve
