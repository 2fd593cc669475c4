// Compiled once per instruction set: SEQSERVE_ISA names it, and SEQSERVE_LAYER is its vector layer.
#include SEQSERVE_LAYER

#include "tiles/attention.h"
#include "tiles/gemm.h"
#include "tiles/rounded_attention.h"
#include "tiles/rounding.h"

#define SEQSERVE_QUOTED(name) #name
#define SEQSERVE_NAME(name) SEQSERVE_QUOTED(name)

namespace seqserve::isa {

extern const Primitives SEQSERVE_ISA = {
    SEQSERVE_NAME(SEQSERVE_ISA),
    kQueryVectors * kLanes,
    lesser<size_t>(16, kQueryVectors* kLanes),
    kRoundedVectors * kLanes,
    normalize,
    activate,
    quantize,
    quantize_activated,
    quantize_normalized,
    multiply,
    rotate,
    attend<TileAttention, kQueryVectors>,
    round_keys,
    attend<RoundedAttention, kRoundedVectors>,
    pool,
    count_firing,
    peak,
};

}  // namespace seqserve::isa
