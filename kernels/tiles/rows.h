// The primitives that work along single rows: norms, activations, rotation, pooling.
//
// Rows go in strips of one vector's lanes, so that a strip's sums, square roots and divisions
// are each one vector operation.
#pragma once

#include "tiles/curves.h"
#include "tiles/parts.h"

namespace seqserve {
namespace {

SEQSERVE_FLAT void normalize(const Norm& layer, ConstRows in, Rows out, size_t rows) {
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

void activate(Activation activation, bool fast, Rows x, ConstRows added, size_t rows,
              size_t width) {
  const auto apply = [=](auto curve) {
    for (size_t r = 0; r < rows; ++r) {
      float* row = x[r];
      const float* more = added.base ? added[r] : nullptr;
      each_vector(width, [&](auto part) {
        const Floats y = curve(part.read(row));
        part.write(row, more ? y + part.read(more) : y);
      });
    }
  };
  if (activation == Activation::kNone)
    return added.base ? apply([](Floats v) { return v; }) : void();
  if (activation == Activation::kRelu) return apply([](Floats v) { return max(splat(0), v); });
  if (activation == Activation::kSilu) return apply([](Floats v) { return gated<false>(v, v); });
  if (fast) return apply([](Floats v) { return fast_gelu(v); });
  if (activation == Activation::kGelu) return apply([](Floats v) { return gelu(v); });
  apply([](Floats v) { return gelu_tanh(v); });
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

SEQSERVE_FLAT void pool(const float* in, size_t total, size_t span, size_t width, bool mean,
                        bool highest, float* out) {
  const auto pool_runs = [&](size_t rows) {
    for (; total >= rows && total;
         total -= rows, in += rows * width, out += (mean + highest) * width) {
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
        if (mean) part.write(out, sum / float(rows));
        if (highest) part.write(out + mean * width, high);
      });
    }
  };
  // The usual spans are constants, so that their loops and divisions go.
  span == 2 ? pool_runs(2) : span == 4 ? pool_runs(4) : pool_runs(span);
  pool_runs(total);
}

}  // namespace
}  // namespace seqserve
