// Dense attention with both of its products in bytes, for INT8 graphs. One query to a lane.
//
// Each feature of the keys and of the values gets its levels from its range over one sequence.
// The keys' offsets move all of a query's scores alike, so they drop out of the softmax, and their
// steps go into the queries. Weights are relative to the best key of their own block.
#pragma once

#include "tiles/curves.h"
#include "tiles/lanes.h"

namespace seqserve {
namespace {

constexpr float kWholeBits =
    0x1p23f;  // adding it to 0 .. 255 leaves the nearest byte at the bottom
constexpr size_t kInt8Vectors = kAccumulators >= 16 ? 4 : 2;

#ifdef SEQSERVE_DOT
constexpr float kSignedTop = 127;
#else
constexpr float kSignedTop = 63;  // so that two products with 255 fit in 16 bits
#endif

// Byte i of each lane is the bottom byte of x[i], which has had kWholeBits added.
SEQSERVE_INLINE Words join_bytes(const Floats (&x)[4]) {
  return (Words(x[0]) & 255) | Words(x[1]) << 8 | Words(x[2]) << 16 | Words(x[3]) << 24;
}

// The same for numbers from -127 to 127, which have had kWholeBits + 128 added.
SEQSERVE_INLINE Words join_signed(const Floats (&x)[4]) { return join_bytes(x) ^ 0x80808080; }

// The lowest value of each of four vectors' columns, and the step that spans them in `steps`.
template <class... Part>
SEQSERVE_INLINE void find_range(ConstRows in, size_t rows, float steps, Floats (&low)[4],
                                Floats (&step)[4], Part... part) {
  Floats high[4];
  SEQSERVE_UNROLL
  for (size_t i = 0; i < 4; ++i) low[i] = splat(kInfinity), high[i] = -low[i];
  for (size_t r = 0; r < rows; ++r) {
    const Floats x[] = {part.read(in[r])...};
    SEQSERVE_UNROLL
    for (size_t i = 0; i < 4; ++i) low[i] = min(low[i], x[i]), high[i] = max(high[i], x[i]);
  }
  SEQSERVE_UNROLL
  for (size_t i = 0; i < 4; ++i) step[i] = max(splat(1e-30f), (high[i] - low[i]) * (1 / steps));
}

SEQSERVE_FLAT void quantize_keys(ConstRows k, ConstRows v, size_t width, const Int8Keys& keys) {
  const Int8Keys out = keys;
  const size_t padded = (out.count + kQuad - 1) / kQuad * kQuad, last = out.count - 1;
  size_t at = 0;
  each_four(width, [&](auto... part) {
    Floats low[4], step[4], factor[4];
    find_range(k, out.count, 255, low, step, part...);
    SEQSERVE_UNROLL
    for (size_t i = 0; i < 4; ++i)
      store(out.k_step + at + i * kLanes, step[i]), factor[i] = 1 / step[i];
    for (size_t key = 0; key < padded; ++key) {
      Floats x[] = {part.read(k[lesser(key, last)])...};
      SEQSERVE_UNROLL
      for (size_t i = 0; i < 4; ++i) x[i] = fma(x[i] - low[i], factor[i], splat(kLowestLevel));
      store_levels(out.k + key * out.stride + at, x);
    }

    find_range(v, out.count, 2 * kSignedTop, low, step, part...);
    SEQSERVE_UNROLL
    for (size_t i = 0; i < 4; ++i) {
      store(out.v_step + at + i * kLanes, step[i]), factor[i] = 1 / step[i];
      store(out.v_centre + at + i * kLanes, fma(step[i], splat(kSignedTop), low[i]));
    }
    for (size_t key = 0; key < padded; key += kQuad) {
      const float* rows[] = {v[key], v[lesser(key + 1, last)], v[lesser(key + 2, last)],
                             v[lesser(key + 3, last)]};
      auto* to = reinterpret_cast<float*>(out.v + key * out.stride) + at;
      size_t i = 0;
      const auto interleave = [&](auto columns) {
        Floats x[4];
        SEQSERVE_UNROLL
        for (size_t r = 0; r < 4; ++r) {
          x[r] =
              fma(columns.read(rows[r]) - low[i], factor[i], splat(kWholeBits + 128 - kSignedTop));
        }
        store(to + i++ * kLanes, Floats(join_signed(x)));
      };
      (interleave(part), ...);
    }
    at += 4 * kLanes;
  });
}

template <size_t vectors>
class Int8Attention {
 public:
  Int8Attention(const Scoring& scoring, const AttentionTile& tile, float* scratch)
      : keys_(*tile.int8_keys),
        width_(scoring.head_width),
        quads_((width_ + kQuad - 1) / kQuad),
        scale_(scoring.scale * kLog2E),
        q_(reinterpret_cast<Row*>(scratch)),
        mixed_(q_ + quads_),
        scores_(mixed_ + quads_ * kQuad),
        lanes_(tile, width_, reinterpret_cast<float*>(scores_ + kKeyBlock)) {}

  void run(size_t head) {
    const size_t column = head * width_;
    Row unit, high = {}, total = {};
    for (size_t v = 0; v < vectors; ++v) unit[v] = round_queries(column, v);
    for (size_t first = 0; first < keys_.count; first += kKeyBlock) {
      const size_t count = lesser<size_t>(kKeyBlock, keys_.count - first);
      Row top, sum, fade, gain;
      score(keys_.k + first * keys_.stride + column, count, top);
      weigh(count, top, unit, sum);
      for (size_t v = 0; v < vectors; ++v) {
        if (first) {
          const Floats peak = max(high[v], top[v]);
          fade[v] = exp2<true>((high[v] - peak) * unit[v]);
          gain[v] = exp2<true>((top[v] - peak) * unit[v]);
          high[v] = peak, total[v] = fma(total[v], fade[v], sum[v] * gain[v]);
        } else {
          high[v] = top[v], total[v] = sum[v];
        }
      }
      mix(keys_.v + first * keys_.stride + column * kQuad, count, first ? fade : nullptr, gain);
    }
    const float *step = keys_.v_step + column, *centre = keys_.v_centre + column;
    for (size_t v = 0; v < vectors; ++v) {
      lanes_.write(column, v, [=, mixed = mixed_, share = 1 / total[v]](size_t d) {
        return fma(mixed[d][v] * share, splat(step[d]), splat(centre[d]));
      });
    }
  }

 private:
  using Row = Floats[vectors];
  using Sums = Words[kQuad][vectors];

  // Fills vector v of q_, and returns what one unit of its scores is worth in powers of two.
  SEQSERVE_FLAT Floats round_queries(size_t column, size_t v) {
    Row* const scaled = mixed_;  // free until the first block is mixed
    Floats size = splat(1e-30f);
    lanes_.read(column, v, [&, steps = keys_.k_step + column](size_t d, Floats x) {
      size = max(size, abs(scaled[d][v] = x * steps[d]));
    });
    for (size_t d = width_; d < quads_ * kQuad; ++d) scaled[d][v] = Floats{};
    const Floats factor = kSignedTop / size;
    for (size_t quad = 0; quad < quads_; ++quad) {
      Floats x[4];
      SEQSERVE_UNROLL
      for (size_t i = 0; i < 4; ++i)
        x[i] = fma(scaled[quad * kQuad + i][v], factor, splat(kWholeBits + 128));
      q_[quad][v] = Floats(join_signed(x));
    }
    return size * (scale_ / kSignedTop);
  }

  // scores_[key] = k[key] . q_, and `top` is their maximum.
  SEQSERVE_FLAT void score(const uint8_t* k, size_t count, Row& top) {
    const size_t stride = keys_.stride;
    const Row *const queries = q_, *const last = queries + quads_;
    Row best;
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) best[v] = splat(-kInfinity);
    for (Row *out = scores_, *end = out + count; out < end; out += kQuad, k += kQuad * stride) {
      Sums sums = {};
      const Row* q = queries;
      const uint8_t* quad = k;
      do {
        each_cell<kQuad, vectors>([&](size_t i, size_t v) {
          sums[i][v] = dot(sums[i][v], splat_quad(quad + i * stride), Words((*q)[v]));
          settle(sums[i][v]);
        });
        quad += kQuad;
      } while (++q < last);
      each_cell<kQuad, vectors>([&](size_t i, size_t v) {
        settle(sums[i][v]);
        best[v] = max(best[v], out[i][v] = to_floats(Ints(sums[i][v])));
      });
    }
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) top[v] = best[v];
  }

  // scores_[quad] becomes the weights of four keys, and `total` the sum of all of them.
  //
  // ((a x + b)^2 + c)^8 is within 0.6 of 255 * 2^x for x <= 0, and rounds to 0 from -9.7 down.
  SEQSERVE_FLAT void weigh(size_t count, const Row& top, const Row& unit, Row& total) {
    constexpr float kRoot = kLowestLevel ? 1.35359f : 1.41387f;  // the 16th root of 127 or 255
    constexpr float a = 0.05536987f * kRoot, b = 0.77357112f * kRoot;
    constexpr float c = 0.40158772f * kRoot * kRoot;
    const Row* const scores = scores_;
    Row* const weights = scores_;
    Row peak, slope;
    Words sums[vectors] = {};
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) peak[v] = top[v], slope[v] = unit[v] * a;
    const auto weigh_quad = [&](size_t key, uint32_t real) {
      SEQSERVE_UNROLL
      for (size_t v = 0; v < vectors; ++v) {
        Floats x[4];
        SEQSERVE_UNROLL
        for (size_t i = 0; i < 4; ++i) {
          Floats y = max(splat(0), fma(scores[key + i][v] - peak[v], slope[v], splat(b)));
          y = fma(y, y, splat(c)), y *= y, y *= y;
          x[i] = fma(y, y, splat(kWholeBits));
        }
        const Words bytes = join_bytes(x) & real;
        weights[key / kQuad][v] = Floats(bytes);
        sums[v] = dot(sums[v], bytes, Words{} + 0x01010101);
      }
    };
    size_t key = 0;
    for (; key + kQuad <= count; key += kQuad) weigh_quad(key, ~0u);
    if (key < count) weigh_quad(key, (1u << 8 * (count - key)) - 1);
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) total[v] = to_floats(Ints(sums[v]));
  }

  // mixed_ = mixed_ * fade + the weighted values * gain; with no `fade`, just the weighted values.
  SEQSERVE_FLAT void mix(const uint8_t* values, size_t count, const Floats* fade, const Row& gain) {
    const size_t stride = kQuad * keys_.stride;
    const Row *const weights = scores_, *const last = weights + (count + kQuad - 1) / kQuad;
    for (Row *out = mixed_, *end = out + width_; out < end; out += kQuad, values += kQuad * kQuad) {
      Sums sums = {};
      const Row* weight = weights;
      const uint8_t* quad = values;
      do {
        each_cell<kQuad, vectors>([&](size_t i, size_t v) {
          sums[i][v] = dot(sums[i][v], Words((*weight)[v]), splat_quad(quad + i * kQuad));
          settle(sums[i][v]);
        });
        quad += stride;
      } while (++weight < last);
      each_cell<kQuad, vectors>([&](size_t i, size_t v) { settle(sums[i][v]); });
      if (fade) {
        each_cell<kQuad, vectors>([&](size_t i, size_t v) {
          out[i][v] = fma(out[i][v], fade[v], to_floats(Ints(sums[i][v])) * gain[v]);
        });
      } else {
        each_cell<kQuad, vectors>(
            [&](size_t i, size_t v) { out[i][v] = to_floats(Ints(sums[i][v])); });
      }
    }
  }

  const Int8Keys keys_;
  const size_t width_, quads_;
  const float scale_;
  Row *const q_, *const mixed_,
                     *const scores_;  // [quads] of bytes, [head width], [keys of a block]
  const QueryLanes<vectors> lanes_;
};

}  // namespace
}  // namespace seqserve
