// Products whose rows are mostly zeros, as they are after a ReLU in a large model. Only the quads
// that hold something are read. Integer sums are exact, so the bits are the dense product's.
#pragma once

#include "tiles/strips.h"

namespace seqserve {
namespace {

// The share of quads in use up to which this is the faster way. It loads a weight for each
// product, while a dense tile reuses them. Where zero is not level 0, nothing can be skipped.
#ifdef SEQSERVE_DOT
constexpr float kSparseShare = kLowestLevel == 0 ? 0.4f : 0;
#else
constexpr float kSparseShare = 0.55f;
#endif

// kColumns columns from `strip.column` on, which are several strips on narrow sets.
SEQSERVE_FLAT void sparse_columns(const Strip& first) {
  constexpr size_t kStrips = kColumns / kTileColumns;
  Strip strips[kStrips];
  for (size_t s = 0; s < kStrips; ++s) strips[s] = first, strips[s].column += s * kTileColumns;
  const UsedQuad *const quads = first.input.quads, *quad = quads;
  const size_t panel_bytes = first.panel_bytes;
  const uint8_t* panels[] = {first.weights, first.weights + panel_bytes};
  for (size_t row = 0; row < first.rows; ++row) {
    // Quads go to two sets of sums in turn, so that a product does not wait for the last one.
    Words sums[2][kStrips][kTileVectors] = {};
    const auto add = [&](size_t set) {
      const Words levels = quad->levels + Words{};
      const size_t offset = quad++->offset;
      prefetch(uintptr_t(panels[0] + offset) + 2 * panel_bytes);
      prefetch(uintptr_t(panels[1] + offset) + 2 * panel_bytes);
      each_cell<kStrips, kTileVectors>([&](size_t s, size_t v) {
        const size_t at = s * kTileColumns + v * kLanes;
        const Words weights = load<Words>(panels[at / kPanel] + offset + at % kPanel * kQuad);
        sums[set][s][v] = dot(sums[set][s][v], levels, weights);
        settle(sums[set][s][v]);
      });
    };
    const UsedQuad* const end = quads + first.input.quad_ends[row];
    while (end - quad >= 2) add(0), add(1);
    if (quad < end) add(0);
    SEQSERVE_UNROLL
    for (size_t s = 0; s < kStrips; ++s) {
      write_sums<1>(strips[s], row,
                    [&](size_t, size_t v) { return sums[0][s][v] + sums[1][s][v]; });
    }
  }
}

}  // namespace
}  // namespace seqserve
