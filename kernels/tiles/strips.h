// A strip of a product's columns, and how its tiles write their results.
#pragma once

#include "tiles/parts.h"

namespace seqserve {
namespace {

constexpr size_t kTileColumns = kTileVectors * kLanes;
static_assert(kColumns % kTileColumns == 0);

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
  for (size_t v = 0, at = strip.column; at < strip.last && v < kTileVectors; ++v, at += kLanes) {
    const Rest part = {at, lesser(kLanes, strip.last - at)};
    part.write(row.out, strip.residual ? values[v] + part.read(row.residual) : values[v]);
  }
}

// y(r, v) is vector v of the tile's row r.
template <size_t rows, class Result>
SEQSERVE_INLINE void write_tile(const Strip& strip, size_t row, Result y) {
  const size_t column = strip.column;
  const Target* targets = strip.targets + row;
  if (__builtin_expect(column + kTileColumns > strip.last, false)) {
    Floats edge[rows][kTileVectors];
    each_cell<rows, kTileVectors>([&](size_t r, size_t v) { edge[r][v] = y(r, v); });
    for (size_t r = 0; r < rows; ++r) write_edge(strip, targets[r], edge[r]);
  } else if (strip.residual) {
    each_cell<rows, kTileVectors>([&](size_t r, size_t v) {
      const size_t at = column + v * kLanes;
      store(targets[r].out + at, y(r, v) + load(targets[r].residual + at));
    });
  } else {
    each_cell<rows, kTileVectors>(
        [&](size_t r, size_t v) { store(targets[r].out + column + v * kLanes, y(r, v)); });
  }
}

// The same for sums(r, v) of byte products, which it turns back into floats.
template <size_t rows, class Sums>
SEQSERVE_INLINE void write_sums(const Strip& strip, size_t row, Sums sums) {
  Floats total[kTileVectors], scale[kTileVectors], bias[kTileVectors];
  SEQSERVE_UNROLL
  for (size_t v = 0; v < kTileVectors; ++v) {
    const size_t at = strip.column + v * kLanes;
    total[v] = -load(strip.total + at), scale[v] = load(strip.scale + at);
    bias[v] = load(strip.bias + at);
  }
  const float *zeros = strip.input.zero + row, *steps = strip.input.step + row;
  Floats zero, step;
  write_tile<rows>(strip, row, [&](size_t r, size_t v) {
    if (v == 0) zero = splat(zeros[r]), step = splat(steps[r]);
    const Floats centred = fma(zero, total[v], to_floats(Ints(sums(r, v))));
    return fma(centred * step, scale[v], bias[v]);
  });
}

}  // namespace
}  // namespace seqserve
