// Matrix products. A tile of a few rows by a few vectors of columns stays in registers over the
// whole depth, so each output is one chain of operations whatever the tile's shape.
#pragma once

#include "tiles/sparse.h"

namespace seqserve {
namespace {

// Bytes fetched ahead for each line of depth. With few rows, a strip has only one tile to do it in.
constexpr size_t kAheadStep = kLanes == 16 ? kLine / 2 : kLine;
constexpr size_t kDeep = 96;  // quads in a product that lasts longer than a miss in the cache

// A whole burst's weights fill half of 16 registers, so there the sums stay in the first-level
// cache. That costs a load and a store, and saves a multiplication, which is what limits the tile.
template <size_t rows, size_t burst>
constexpr bool kSumsInMemory = kAccumulators < 16 && burst == kBurst && rows > 1;

// sums[v] += levels[0 .. quads) . weights[.][v]
template <bool in_memory, size_t quads>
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
  Halves pairs[kTileVectors];
  Words quad;
  each_cell<quads, kTileVectors>([&](size_t q, size_t v) {
    if (v == 0) quad = splat_quad(levels + q * kQuad);
    pairs[v] = (q ? pairs[v] : Halves{}) + pair_products(quad, weights[q][v]);
    settle(pairs[v]);
  });
  each_cell<1, kTileVectors>([&](size_t, size_t v) {
    sums[v] += widen(pairs[v]);
    if constexpr (!in_memory) settle(sums[v]);
  });
  if constexpr (in_memory) keep_in_memory();
#endif
}

#ifdef SEQSERVE_DOT
constexpr size_t kLongBurst = 1, kBurstRows = kTileRows;  // the dot product adds in 32 bits
#else
constexpr size_t kLongBurst = kBurst, kBurstRows = 8;
#endif

template <size_t rows, size_t burst>
SEQSERVE_FLAT void int8_tile(const Strip& strip, size_t row) {
  const size_t stride = strip.input.stride, ahead_step = kBurst * strip.ahead_step;
  const uint8_t* levels = static_cast<const uint8_t*>(strip.input.data) + row * stride;
  const uint8_t *panel = strip.weights, *const end = panel + strip.panel_bytes;
  constexpr bool in_memory = kSumsInMemory<rows, burst>;
  Words sums[rows][kTileVectors];
  each_cell<rows, kTileVectors>([&](size_t r, size_t v) { sums[r][v] = Words{}; });
  if constexpr (in_memory) expose(sums);
  uintptr_t ahead = strip.ahead;
  do {
    SEQSERVE_UNROLL
    for (size_t line = 0; line < kBurst * kAheadStep / kLine; ++line)
      prefetch(ahead + line * kLine);
    ahead += ahead_step;
    SEQSERVE_UNROLL
    for (size_t first = 0; first < kBurst; first += burst) {
      Words weights[burst][kTileVectors];
      each_cell<burst, kTileVectors>([&](size_t q, size_t v) {
        weights[q][v] = load<Words>(panel + strip.offset(v) + (first + q) * kLine);
        settle(weights[q][v]);
      });
      each_cell<rows, 1>([&](size_t r, size_t) {
        accumulate<in_memory>(sums[r], levels + r * stride + first * kQuad, weights);
      });
    }
    levels += kBurst * kQuad, panel += kBurst * kLine;
  } while (panel < end);

  write_sums<rows>(strip, row, [&](size_t r, size_t v) {
    if constexpr (!in_memory) settle(sums[r][v]);
    return sums[r][v];
  });
}

template <size_t rows>
SEQSERVE_FLAT void fp32_tile(const Strip& strip, size_t row) {
  const ConstRows in = {static_cast<const float*>(strip.input.data),
                        strip.input.stride / sizeof(float), strip.input.index};
  const float* x[rows];
  each_cell<rows, 1>([&](size_t r, size_t) { x[r] = in[row + r]; });
  const uint8_t *panel = strip.weights, *const end = panel + strip.panel_bytes;
  Floats sums[rows][kTileVectors] = {};
  uintptr_t ahead = strip.ahead;
  size_t input = 0;
  do {
    prefetch(ahead);
    ahead += strip.ahead_step;
    each_cell<rows, kTileVectors>([&](size_t r, size_t v) {
      sums[r][v] = fma(splat(x[r][input]), load(panel + strip.offset(v)), sums[r][v]);
    });
    ++input, panel += kLine;
  } while (panel < end);
  const float* bias = strip.bias + strip.column;
  write_tile<rows>(strip, row,
                   [&](size_t r, size_t v) { return sums[r][v] + load(bias + v * kLanes); });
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
                                       : run_strip<kBurstRows, kLongBurst>;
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
  const bool sparse = product.input.quads;
  for (; strip.column < product.last; strip.column += sparse ? kColumns : kTileColumns) {
    const auto* panel =
        static_cast<const uint8_t*>(matrix.weights) + strip.column / kPanel * panel_bytes;
    strip.weights = panel + strip.column % kPanel * kQuad;
    strip.ahead = uintptr_t(panel) + greater(kTileColumns, kPanel) / kPanel * panel_bytes;
    strip.ahead_step = kAheadStep;
    sparse ? sparse_columns(strip) : run(strip, 0);
  }
}

// The tiles' arithmetic with nothing to load.
SEQSERVE_FLAT double peak(bool quantized, size_t rounds) {
  constexpr size_t kChains = kAccumulators / kTileVectors;
  if (quantized) {
    Words sums[kBurstRows][kTileVectors] = {};
    uint8_t levels[kBurstRows][kBurst * kQuad] = {};
    if constexpr (kSumsInMemory<kBurstRows, kLongBurst>) expose(sums);
    for (size_t round = 0; round < rounds; ++round) {
      expose(levels);
      Words weights[kLongBurst][kTileVectors];
      SEQSERVE_UNROLL
      for (size_t i = 0; i < kLongBurst * kTileVectors; ++i) {
        settle(weights[i / kTileVectors][i % kTileVectors] = Words{});
      }
      SEQSERVE_UNROLL
      for (size_t r = 0; r < kBurstRows; ++r) {
        accumulate<kSumsInMemory<kBurstRows, kLongBurst>>(sums[r], levels[r], weights);
      }
    }
    return double(rounds) * kBurstRows * kTileColumns * kLongBurst * kQuad;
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
