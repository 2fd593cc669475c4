// Matrix products. A tile of a few rows by a few vectors of columns stays in registers over the
// whole depth, so each output is one chain of operations whatever the tile's shape.
#pragma once

#include "tiles/rows.h"

namespace seqserve {
namespace {

constexpr size_t kTileColumns = kTileVectors * kLanes;
static_assert(kColumns % kTileColumns == 0);

// Makes the compiler finish a value here. Left alone, it reorders a tile's integer sums until
// they no longer fit in registers.
template <class Vector>
SEQSERVE_INLINE void settle([[maybe_unused]] Vector& value) {
#if defined(SEQSERVE_EMULATED)
#elif defined(__x86_64__)
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

SEQSERVE_INLINE Words splat_quad(const uint8_t* from) { return load<uint32_t>(from) + Words{}; }

// sums[v] += levels[0 .. quads) . weights[.][v]
template <size_t quads>
SEQSERVE_INLINE void accumulate(Words (&sums)[kTileVectors], const uint8_t* levels,
                                const Words (&weights)[quads][kTileVectors]) {
#ifdef SEQSERVE_DOT
  static_assert(quads == 1);
  const Words quad = splat_quad(levels);
  SEQSERVE_UNROLL
  for (size_t v = 0; v < kTileVectors; ++v) {
    sums[v] = dot(sums[v], quad, weights[0][v]);
    settle(sums[v]);
  }
#else
  Halves pairs[kTileVectors] = {};
  SEQSERVE_UNROLL
  for (size_t q = 0; q < quads; ++q) {
    const Words quad = splat_quad(levels + q * kQuad);
    SEQSERVE_UNROLL
    for (size_t v = 0; v < kTileVectors; ++v) {
      pairs[v] += pair_products(quad, weights[q][v]);
      settle(pairs[v]);
    }
  }
  SEQSERVE_UNROLL
  for (size_t v = 0; v < kTileVectors; ++v) {
    sums[v] += widen(pairs[v]);
    settle(sums[v]);
  }
#endif
}

#ifdef SEQSERVE_DOT
constexpr size_t kLongBurst = 1;  // the dot product adds in 32 bits
#else
constexpr size_t kLongBurst = kTileBurst;
#endif

// One strip of kTileColumns columns, from its first row to its last.
struct Strip {
  const Product& product;
  size_t column;
  const uint8_t* weights;
  size_t panel_bytes;
  // The next strip's weights are fetched into the cache while this one's rows are computed.
  uintptr_t ahead;
  size_t ahead_step;  // bytes for each line of depth; 0 once they have all been asked for

  SEQSERVE_INLINE const uint8_t* vector(size_t v) const {
    return weights + v * kLanes / kPanel * panel_bytes + v * kLanes % kPanel * kQuad;
  }
};

// The matrix's last columns, where a tile overhangs the output.
__attribute__((noinline)) void write_edge(const Strip& strip, size_t row, const Floats* values) {
  const Product& product = strip.product;
  for (size_t v = 0, at = strip.column; at < product.last; ++v, at += kLanes) {
    const Rest part = {at, lesser(kLanes, product.last - at)};
    const Floats y = values[v];
    part.write(product.out[row], product.residual.base ? y + part.read(product.residual[row]) : y);
  }
}

template <size_t rows, class Value>
SEQSERVE_INLINE void write_tile(const Strip& strip, size_t row, Value value) {
  const size_t column = strip.column;
  const Rows out = strip.product.out.from(row);
  const ConstRows residual = strip.product.residual.from(row);
  if (column + kTileColumns > strip.product.last) {
    Floats edge[rows][kTileVectors];
    SEQSERVE_UNROLL
    for (size_t r = 0; r < rows; ++r) {
      SEQSERVE_UNROLL
      for (size_t v = 0; v < kTileVectors; ++v) edge[r][v] = value(r, v);
    }
    for (size_t r = 0; r < rows; ++r) write_edge(strip, row + r, edge[r]);
    return;
  }
  SEQSERVE_UNROLL
  for (size_t r = 0; r < rows; ++r) {
    Floats y[kTileVectors];
    SEQSERVE_UNROLL
    for (size_t v = 0; v < kTileVectors; ++v) y[v] = value(r, v);
    if (residual.base) {
      const float* from = residual[r] + column;
      SEQSERVE_UNROLL
      for (size_t v = 0; v < kTileVectors; ++v) y[v] += load(from + v * kLanes);
    }
    float* to = out[r] + column;
    SEQSERVE_UNROLL
    for (size_t v = 0; v < kTileVectors; ++v) store(to + v * kLanes, y[v]);
  }
}

template <size_t rows, size_t burst>
SEQSERVE_INLINE void int8_tile(const Strip& strip, size_t row) {
  const Operand input = strip.product.input;
  const Matrix& matrix = *strip.product.matrix;
  const uint8_t* levels = static_cast<const uint8_t*>(input.data) + row * input.stride;
  Words sums[rows][kTileVectors] = {};
  uintptr_t ahead = strip.ahead;
  size_t line = 0;
  do {
    prefetch(ahead), prefetch(ahead + kLine);
    ahead += kBurst * strip.ahead_step;
    SEQSERVE_UNROLL
    for (size_t first = 0; first < kBurst; first += burst) {
      Words weights[burst][kTileVectors];
      SEQSERVE_UNROLL
      for (size_t i = 0; i < burst * kTileVectors; ++i) {
        const size_t q = i / kTileVectors, v = i % kTileVectors;
        weights[q][v] = load<Words>(strip.vector(v) + line + (first + q) * kLine);
        settle(weights[q][v]);
      }
      SEQSERVE_UNROLL
      for (size_t r = 0; r < rows; ++r) {
        accumulate(sums[r], levels + r * input.stride + first * kQuad, weights);
      }
    }
    levels += kBurst * kQuad, line += kBurst * kLine;
  } while (line < strip.panel_bytes);

  Floats scale[kTileVectors], total[kTileVectors], bias[kTileVectors];
  SEQSERVE_UNROLL
  for (size_t v = 0; v < kTileVectors; ++v) {
    const size_t at = strip.column + v * kLanes;
    scale[v] = load(matrix.scale + at), total[v] = load(matrix.total + at);
    bias[v] = load(matrix.bias + at);
  }
  write_tile<rows>(strip, row, [&](size_t r, size_t v) __attribute__((always_inline)) {
    const Floats centred = fma(splat(input.zero[row + r]), -total[v], to_floats(Ints(sums[r][v])));
    return fma(centred * input.step[row + r], scale[v], bias[v]);
  });
}

template <size_t rows>
SEQSERVE_INLINE void fp32_tile(const Strip& strip, size_t row) {
  const size_t stride = strip.product.input.stride / sizeof(float);
  const float* x = static_cast<const float*>(strip.product.input.data) + row * stride;
  const float* bias = strip.product.matrix->bias + strip.column;
  Floats sums[rows][kTileVectors] = {};
  uintptr_t ahead = strip.ahead;
  size_t line = 0;
  do {
    prefetch(ahead);
    ahead += strip.ahead_step;
    Floats weights[kTileVectors];
    SEQSERVE_UNROLL
    for (size_t v = 0; v < kTileVectors; ++v) weights[v] = load(strip.vector(v) + line);
    SEQSERVE_UNROLL
    for (size_t i = 0; i < rows * kTileVectors; ++i) {
      const size_t r = i / kTileVectors, v = i % kTileVectors;
      sums[r][v] = fma(splat(x[r * stride]), weights[v], sums[r][v]);
    }
    ++x, line += kLine;
  } while (line < strip.panel_bytes);
  write_tile<rows>(strip, row, [&](size_t r, size_t v) __attribute__((always_inline)) {
    return sums[r][v] + load(bias + v * kLanes);
  });
}

// Runs tiles of `rows` rows from `row` on, then smaller ones. Burst 0 is fp32.
template <size_t rows, size_t burst>
__attribute__((noinline)) void run_strip(Strip& strip, size_t row) {
  const uintptr_t enough = uintptr_t(strip.weights) + 2 * kColumns / kPanel * strip.panel_bytes;
  for (; row + rows <= strip.product.rows; row += rows) {
    if constexpr (burst == 0) {
      fp32_tile<rows>(strip, row);
    } else {
      int8_tile<rows, burst>(strip, row);
    }
    strip.ahead += strip.panel_bytes / kLine * strip.ahead_step;
    if (strip.ahead >= enough) strip.ahead_step = 0;
  }
  if constexpr (rows > 1) {
    if (row < strip.product.rows) run_strip<(rows > 4 ? 4 : rows / 2), burst>(strip, row);
  }
}

void multiply(const Product& product) {
  const Matrix& matrix = *product.matrix;
  constexpr size_t kFloatRows = greater(kTileRows, kAccumulators / kTileVectors / 2 * 2);
  const auto run = matrix.burst == 0   ? run_strip<kFloatRows, 0>
                   : matrix.burst == 1 ? run_strip<kTileRows, 1>
                                       : run_strip<kTileRows, kLongBurst>;
  const size_t panel_bytes = matrix.depth * kLine;
  for (size_t column = product.first; column < product.last; column += kTileColumns) {
    const auto* panel = static_cast<const uint8_t*>(matrix.weights) + column / kPanel * panel_bytes;
    const uintptr_t next = uintptr_t(panel) + greater(kTileColumns, kPanel) / kPanel * panel_bytes;
    Strip strip = {product, column, panel + column % kPanel * kQuad, panel_bytes, next, kLine / 2};
    run(strip, 0);
  }
}

// The tiles' arithmetic with nothing to load.
double peak(bool quantized, size_t rounds) {
  constexpr size_t kChains = kAccumulators / kTileVectors;
  if (quantized) {
    Words sums[kTileRows][kTileVectors] = {}, weights[kLongBurst][kTileVectors] = {};
    uint8_t levels[kTileRows][kBurst * kQuad] = {};
    for (size_t round = 0; round < rounds; ++round) {
      asm volatile("" : : "r"(levels) : "memory");
      SEQSERVE_UNROLL
      for (size_t i = 0; i < kLongBurst * kTileVectors; ++i) {
        settle(weights[i / kTileVectors][i % kTileVectors]);
      }
      SEQSERVE_UNROLL
      for (size_t r = 0; r < kTileRows; ++r) accumulate(sums[r], levels[r], weights);
    }
    return double(rounds) * kTileRows * kTileColumns * kLongBurst * kQuad;
  }
  Floats sums[kChains * kTileVectors] = {}, factor = {};
  for (size_t round = 0; round < rounds; ++round) {
    _Pragma("GCC unroll 32") for (Floats& sum : sums) {
      settle(factor);
      sum = fma(factor, factor, sum);
      settle(sum);
    }
  }
  return double(rounds) * kChains * kTileColumns;
}

}  // namespace
}  // namespace seqserve
