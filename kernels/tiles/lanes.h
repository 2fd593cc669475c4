// Moves a tile of queries between rows and vector lanes, one query to a lane.
#pragma once

#include "tiles/parts.h"

namespace seqserve {
namespace {

template <size_t vectors>
class QueryLanes {
 public:
  // Spare lanes repeat the last query, and write to `sink`, which is as wide as a head.
  QueryLanes(const AttentionTile& tile, size_t head_width, float* sink)
      : tile_(tile), width_(head_width), sink_(sink) {
    for (size_t i = 0; i < vectors * kLanes; ++i) {
      in_[i] = tile.q + lesser(i, tile.queries - 1) * tile.stride;
    }
  }

  // Calls take(d, feature d of the queries in vector v), for the head that starts at `column`.
  template <class Take>
  SEQSERVE_INLINE void read(size_t column, size_t v, Take take) const {
    const size_t width = width_, whole = width / 4 * 4;
    const float* const* rows = in_ + v * kLanes;
    for (size_t d = 0; d < whole; d += 4) {
      Floats block[4];
      SEQSERVE_UNROLL
      for (size_t i = 0; i < 4; ++i) block[i] = load_groups(rows + i, column + d);
      transpose_groups(block);
      SEQSERVE_UNROLL
      for (size_t i = 0; i < 4; ++i) take(d + i, block[i]);
    }
    for (size_t d = whole; d < width; ++d) {
      Floats feature = {};
      for (size_t i = 0; i < kLanes; ++i) feature[i] = rows[i][column + d];
      take(d, feature);
    }
  }

  // The reverse: give(d) is feature d of the answers.
  template <class Give>
  SEQSERVE_INLINE void write(size_t column, size_t v, Give give) const {
    const size_t width = width_, whole = width / 4 * 4;
    float* rows[kLanes];
    for (size_t i = 0, query = v * kLanes; i < kLanes; ++i, ++query) {
      rows[i] = query < tile_.queries ? tile_.out + query * tile_.stride + column : sink_;
    }
    for (size_t d = 0; d < whole; d += 4) {
      Floats block[4] = {give(d), give(d + 1), give(d + 2), give(d + 3)};
      transpose_groups(block);
      SEQSERVE_UNROLL
      for (size_t i = 0; i < 4; ++i) store_groups(rows + i, d, block[i]);
    }
    for (size_t d = whole; d < width; ++d) {
      const Floats feature = give(d);
      for (size_t i = 0; i < kLanes; ++i) rows[i][d] = feature[i];
    }
  }

 private:
  const AttentionTile tile_;
  const size_t width_;
  float* const sink_;
  const float* in_[vectors * kLanes];
};

// Runs Attention<n> on some heads of a tile, with the fewest vectors n that hold its queries.
template <template <size_t> class Attention, size_t vectors>
void attend(const Scoring& scoring, const AttentionTile& tile, size_t first, size_t heads,
            float* scratch) {
  if constexpr (vectors > 1) {
    if (tile.queries <= (vectors - 1) * kLanes) {
      return attend<Attention, vectors - 1>(scoring, tile, first, heads, scratch);
    }
  }
  Attention<vectors> attention(scoring, tile, scratch);
  for (size_t head = first; head < first + heads; ++head) attention.run(head);
}

}  // namespace
}  // namespace seqserve
