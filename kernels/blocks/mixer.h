// Runs attention on projected queries, keys and values, in tiles of queries.
#pragma once

#include "blocks/machine.h"

namespace seqserve {

// Each of `sequences` is like a tile, but with any number of queries.
void mix_values(const Machine&, const Scoring&, const AttentionTile* sequences, size_t count);

}  // namespace seqserve
