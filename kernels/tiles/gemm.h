// Matrix products. A tile of a few rows by a few vectors of columns stays in registers over the
// whole depth, so each output is one chain of operations whatever the tile's shape.
#pragma once

#include "tiles/parts.h"

namespace seqserve {
namespace {

constexpr size_t kTileColumns = kTileVectors * kLanes;
static_assert(kColumns % kTileColumns == 0);
constexpr size_t kDeep = 96;  // quads in a product that lasts longer than a miss in the cache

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

// Where one row's results go, and what is added to them. Tiles read these in place of the indices.
struct Target {
  float* out;
  const float* residual;
};

// One strip of kTileColumns columns, from its first row to its last.
struct Strip {
  Operand input;
  const Target* targets;
  size_t rows, column, last;
  bool residual;
  const float *scale, *total, *bias;
  const uint8_t* weights;
  size_t panel_bytes;
  // The next strip's weights are fetched into the cache while this one's rows are computed.
  uintptr_t ahead;
  size_t ahead_step;  // bytes for each line of depth; 0 once they have all been asked for

  // Of the weights of the strip's vector v.
  size_t offset(size_t v) const {
    return v * kLanes / kPanel * panel_bytes + v * kLanes % kPanel * kQuad;
  }
};

// The matrix's last columns, where a tile overhangs the output.
__attribute__((noinline)) void write_edge(const Strip& strip, Target row, const Floats* values) {
  for (size_t v = 0, at = strip.column; at < strip.last; ++v, at += kLanes) {
    const Rest part = {at, lesser(kLanes, strip.last - at)};
    part.write(row.out, strip.residual ? values[v] + part.read(row.residual) : values[v]);
  }
}

template <size_t rows>
SEQSERVE_INLINE void write_tile(const Strip& strip, size_t row,
                                const Floats (&y)[rows][kTileVectors]) {
  const size_t column = strip.column;
  const Target* targets = strip.targets + row;
  if (__builtin_expect(column + kTileColumns > strip.last, false)) {
    Floats edge[rows][kTileVectors];
    each_cell<rows, kTileVectors>([&](size_t r, size_t v) { edge[r][v] = y[r][v]; });
    for (size_t r = 0; r < rows; ++r) write_edge(strip, targets[r], edge[r]);
  } else if (strip.residual) {
    each_cell<rows, kTileVectors>([&](size_t r, size_t v) {
      const size_t at = column + v * kLanes;
      store(targets[r].out + at, y[r][v] + load(targets[r].residual + at));
    });
  } else {
    each_cell<rows, kTileVectors>(
        [&](size_t r, size_t v) { store(targets[r].out + column + v * kLanes, y[r][v]); });
  }
}

template <size_t rows, size_t burst>
SEQSERVE_FLAT void int8_tile(const Strip& strip, size_t row) {
  const size_t stride = strip.input.stride, ahead_step = kBurst * strip.ahead_step;
  const uint8_t* levels = static_cast<const uint8_t*>(strip.input.data) + row * stride;
  const uint8_t *panel = strip.weights, *const end = panel + strip.panel_bytes;
  Words sums[rows][kTileVectors] = {};
  uintptr_t ahead = strip.ahead;
  do {
    prefetch(ahead), prefetch(ahead + kLine);
    ahead += ahead_step;
    SEQSERVE_UNROLL
    for (size_t first = 0; first < kBurst; first += burst) {
      Words weights[burst][kTileVectors];
      each_cell<burst, kTileVectors>([&](size_t q, size_t v) {
        weights[q][v] = load<Words>(panel + strip.offset(v) + (first + q) * kLine);
        settle(weights[q][v]);
      });
      SEQSERVE_UNROLL
      for (size_t r = 0; r < rows; ++r)
        accumulate(sums[r], levels + r * stride + first * kQuad, weights);
    }
    levels += kBurst * kQuad, panel += kBurst * kLine;
  } while (panel < end);

  const float *zero = strip.input.zero + row, *step = strip.input.step + row;
  Floats y[rows][kTileVectors];
  each_cell<rows, kTileVectors>([&](size_t r, size_t v) {
    const size_t at = strip.column + v * kLanes;
    settle(sums[r][v]);
    const Floats centred =
        fma(splat(zero[r]), -load(strip.total + at), to_floats(Ints(sums[r][v])));
    y[r][v] = fma(centred * step[r], load(strip.scale + at), load(strip.bias + at));
  });
  write_tile(strip, row, y);
}

template <size_t rows>
SEQSERVE_FLAT void fp32_tile(const Strip& strip, size_t row) {
  const size_t stride = strip.input.stride / sizeof(float);
  const float* x = static_cast<const float*>(strip.input.data) + row * stride;
  const uint8_t *panel = strip.weights, *const end = panel + strip.panel_bytes;
  Floats sums[rows][kTileVectors] = {};
  uintptr_t ahead = strip.ahead;
  do {
    prefetch(ahead);
    ahead += strip.ahead_step;
    each_cell<rows, kTileVectors>([&](size_t r, size_t v) {
      sums[r][v] = fma(splat(x[r * stride]), load(panel + strip.offset(v)), sums[r][v]);
    });
    ++x, panel += kLine;
  } while (panel < end);
  each_cell<rows, kTileVectors>(
      [&](size_t r, size_t v) { sums[r][v] += load(strip.bias + strip.column + v * kLanes); });
  write_tile(strip, row, sums);
}

// A wide layer's outputs and residuals lie outside the cache, and arrive while its tile computes.
// Inlined, this would take registers from the tile's loop.
__attribute__((noinline)) void fetch_targets(const Strip& strip, size_t row, size_t rows) {
  for (const Target *target = strip.targets + row, *end = target + rows; target < end; ++target) {
    for (size_t at = strip.column; at < strip.column + kTileColumns; at += 16) {
      prefetch(uintptr_t(target->out + at));
      if (strip.residual) prefetch(uintptr_t(target->residual + at));
    }
  }
  asm volatile("");  // or GCC drops the call, as one with no effect
}

// Runs tiles of `rows` rows from `row` on, then smaller ones. Burst 0 is fp32.
template <size_t rows, size_t burst>
void run_strip(Strip& strip, size_t row) {
  const uintptr_t enough = uintptr_t(strip.weights) + 2 * kColumns / kPanel * strip.panel_bytes;
  for (; row + rows <= strip.rows; row += rows) {
    if constexpr (burst == 0) {
      fp32_tile<rows>(strip, row);
    } else {
      if (strip.panel_bytes >= kDeep * kLine) fetch_targets(strip, row, rows);
      int8_tile<rows, burst>(strip, row);
    }
    strip.ahead += strip.panel_bytes / kLine * strip.ahead_step;
    if (strip.ahead >= enough) strip.ahead_step = 0;
  }
  if constexpr (rows > 1) {
    if (row < strip.rows) run_strip<(rows > 4 ? 4 : rows / 2), burst>(strip, row);
  }
}

void multiply(const Product& product) {
  const Matrix& matrix = *product.matrix;
  constexpr size_t kFloatRows = greater(kTileRows, kAccumulators / kTileVectors / 2 * 2);
  const auto run = matrix.burst == 0   ? run_strip<kFloatRows, 0>
                   : matrix.burst == 1 ? run_strip<kTileRows, 1>
                                       : run_strip<kTileRows, kLongBurst>;
  Target targets[kMostRows];
  each_row(product.out, product.rows, [&](size_t r, float* row) { targets[r].out = row; });
  if (product.residual.base) {
    each_row(product.residual, product.rows,
             [&](size_t r, const float* row) { targets[r].residual = row; });
  }

  const size_t panel_bytes = matrix.depth * kLine;
  Strip strip = {product.input,
                 targets,
                 product.rows,
                 product.first,
                 product.last,
                 product.residual.base != nullptr,
                 matrix.scale,
                 matrix.total,
                 matrix.bias,
                 nullptr,
                 panel_bytes,
                 0,
                 0};
  for (; strip.column < product.last; strip.column += kTileColumns) {
    const auto* panel =
        static_cast<const uint8_t*>(matrix.weights) + strip.column / kPanel * panel_bytes;
    strip.weights = panel + strip.column % kPanel * kQuad;
    strip.ahead = uintptr_t(panel) + greater(kTileColumns, kPanel) / kPanel * panel_bytes;
    strip.ahead_step = kLine / 2;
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
    SEQSERVE_UNROLL
    for (Floats& sum : sums) {
      settle(factor);
      sum = fma(factor, factor, sum);
      settle(sum);
    }
  }
  return double(rounds) * kChains * kTileColumns;
}

}  // namespace
}  // namespace seqserve
