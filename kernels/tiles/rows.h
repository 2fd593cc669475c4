// The primitives that work along single rows: norms, activations, rounding, rotation, pooling.
//
// Rows go in strips of one vector's lanes, so that a strip's sums, square roots and divisions
// are each one vector operation.
#pragma once

#include "tiles/curves.h"

namespace seqserve {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };
constexpr auto kMin = [](Floats a, Floats b) { return min(a, b); };
constexpr auto kMax = [](Floats a, Floats b) { return max(a, b); };

template <class Number>
constexpr Number lesser(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
constexpr Number greater(Number a, Number b) {
  return a < b ? b : a;
}

// The same columns of any row: a whole vector, or what is left at the end.
struct Whole {
  size_t at;
  Floats read(const float* row, float = 0) const { return load(row + at); }
  void write(float* row, Floats x) const { store(row + at, x); }
};

struct Rest {
  size_t at, count;
  Floats read(const float* row, float fill = 0) const { return load_some(row + at, count, fill); }
  void write(float* row, Floats x) const { store_some(row + at, x, count); }
};

template <class Visit>
SEQSERVE_INLINE void each_vector(size_t width, Visit visit, size_t at = 0) {
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    SEQSERVE_UNROLL
    for (size_t i = 0; i < 4; ++i) visit(Whole{at + i * kLanes});
  }
  for (; at + kLanes <= width; at += kLanes) visit(Whole{at});
  if (at < width) visit(Rest{at, width - at});
}

void normalize(const Norm& layer, ConstRows in, Rows out, size_t rows) {
  const Norm norm = layer;
  const float share = 1 / float(norm.width);
  for (size_t first = 0; first < rows; first += kLanes) {
    const size_t count = lesser(kLanes, rows - first);
    Floats partial[kLanes];
    float means[kLanes] = {}, scales[kLanes];
    for (size_t r = count; r < kLanes; ++r) partial[r] = Floats{};
    if (!norm.rms) {
      for (size_t r = 0; r < count; ++r) {
        const float* row = in[first + r];
        Floats sum = {};
        each_vector(norm.width, [&](auto part) { sum += part.read(row); });
        partial[r] = sum;
      }
      store(means, fold(partial, kAdd) * share);
    }
    for (size_t r = 0; r < count; ++r) {
      const float *row = in[first + r], mean = means[r];
      Floats power = {};
      each_vector(norm.width, [&](auto part) {
        const Floats centred = part.read(row, mean) - mean;
        power = fma(centred, centred, power);
      });
      partial[r] = power;
    }
    store(scales, 1 / sqrt(fold(partial, kAdd) * share + norm.epsilon));
    for (size_t r = 0; r < count; ++r) {
      const float *row = in[first + r], mean = means[r], scale = scales[r];
      float* to = out[first + r];
      each_vector(norm.width, [&](auto part) {
        const Floats unit = (part.read(row) - mean) * scale;
        part.write(to, fma(unit, part.read(norm.gain), part.read(norm.shift)));
      });
    }
  }
}

void activate(Activation activation, bool fast, Rows x, size_t rows, size_t width) {
  const auto apply = [=](auto curve) {
    for (size_t r = 0; r < rows; ++r) {
      float* row = x[r];
      each_vector(width, [&](auto part) { part.write(row, curve(part.read(row))); });
    }
  };
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu) return apply([](Floats v) { return max(splat(0), v); });
  if (activation == Activation::kSilu) return apply([](Floats v) { return gated<false>(v, v); });
  if (fast) return apply([](Floats v) { return fast_gelu(v); });
  if (activation == Activation::kGelu) return apply([](Floats v) { return gelu(v); });
  apply([](Floats v) { return gelu_tanh(v); });
}

// Each row gets 256 levels from its lowest value to its highest, with zero exactly on one.
template <bool smoothed>
void quantize_strip(ConstRows in, const float* smoothing, Levels out, size_t rows, size_t width) {
  const auto value = [=](const float* row, auto part) {
    return smoothed ? part.read(row) * part.read(smoothing) : part.read(row);
  };
  Floats lows[kLanes], highs[kLanes];
  for (size_t r = rows; r < kLanes; ++r) lows[r] = highs[r] = Floats{};
  for (size_t r = 0; r < rows; ++r) {
    const float* row = in[r];
    Floats low = {}, high = {};
    size_t at = 0;
    for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
      const Floats a = value(row, Whole{at}), b = value(row, Whole{at + kLanes});
      const Floats c = value(row, Whole{at + 2 * kLanes}), d = value(row, Whole{at + 3 * kLanes});
      low = min(low, min(min(a, b), min(c, d)));
      high = max(high, max(max(a, b), max(c, d)));
    }
    const auto include = [&](auto part) {
      low = min(low, value(row, part));
      high = max(high, value(row, part));
    };
    each_vector(width, include, at);
    lows[r] = low, highs[r] = high;
  }

  const Floats low = fold(lows, kMin), high = fold(highs, kMax);
  const Floats step = max(splat(1e-30f), (high - low) * (1.f / 255)), inverse = 1 / step;
  const Floats zero = ((0x1p23f - low * inverse) - 0x1p23f) + kLowestLevel;
  float inverses[kLanes], zeros[kLanes];
  store(inverses, inverse), store(zeros, zero);
  store_some(out.step, step, rows), store_some(out.zero, zero, rows);

  for (size_t r = 0; r < rows; ++r) {
    const float* row = in[r];
    const Floats factor = splat(inverses[r]), offset = splat(zeros[r]);
    uint8_t* to = out.data + r * out.stride;
    Floats levels[4];
    size_t at = 0;
    for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
      SEQSERVE_UNROLL
      for (size_t i = 0; i < 4; ++i) {
        levels[i] = fma(value(row, Whole{at + i * kLanes}), factor, offset);
      }
      store_levels(to + at, levels);
    }
    if (at == width) continue;
    SEQSERVE_UNROLL
    for (size_t i = 0; i < 4; ++i) {
      const size_t start = lesser(at + i * kLanes, width);
      levels[i] = fma(value(row, Rest{start, lesser(kLanes, width - start)}), factor, offset);
    }
    store_levels(to + at, levels);
  }
}

void quantize(ConstRows in, const float* smoothing, Levels out, size_t rows, size_t width) {
  const auto strip = smoothing ? quantize_strip<true> : quantize_strip<false>;
  for (size_t r = 0; r < rows; r += kLanes) {
    const Levels to = {out.data + r * out.stride, out.stride, out.step + r, out.zero + r};
    strip(in.from(r), smoothing, to, lesser(kLanes, rows - r), width);
  }
}

void rotate(const Scoring& scoring, const float* turns, const int32_t* positions, Rows x,
            size_t rows) {
  const size_t head_width = scoring.head_width, half = head_width / 2;
  for (size_t r = 0; r < rows; ++r) {
    const float* turn = turns + size_t(positions[r]) * head_width;
    for (size_t head = 0; head < scoring.heads; ++head) {
      float *low = x[r] + head * head_width, *high = low + half;
      each_vector(half, [&](auto part) {
        const Floats cos = part.read(turn), sin = part.read(turn + half);
        const Floats a = part.read(low), b = part.read(high);
        part.write(low, fma(a, cos, -b * sin));
        part.write(high, fma(b, cos, a * sin));
      });
    }
  }
}

void pool(const float* in, size_t rows, size_t width, float* mean, float* highest) {
  each_vector(width, [=](auto part) {
    Floats sum = {}, high = splat(-kInfinity);
    const float* row = in;
    size_t left = rows;
    for (; left >= 4; left -= 4, row += 4 * width) {
      const Floats a = part.read(row), b = part.read(row + width);
      const Floats c = part.read(row + 2 * width), d = part.read(row + 3 * width);
      sum += (a + b) + (c + d);
      high = max(high, max(max(a, b), max(c, d)));
    }
    for (; left; --left, row += width) sum += part.read(row), high = max(high, part.read(row));
    if (mean) part.write(mean, sum / float(rows));
    if (highest) part.write(highest, high);
  });
}

}  // namespace
}  // namespace seqserve
