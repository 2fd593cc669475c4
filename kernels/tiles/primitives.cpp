// Compiled once per instruction set: SEQSERVE_ISA names it, and SEQSERVE_LAYER is its vector layer.
#include SEQSERVE_LAYER

#include "tiles/attention.h"
#include "tiles/firing.h"
#include "tiles/gemm.h"
#include "tiles/int8_attention.h"
#include "tiles/nearest.h"
#include "tiles/quantize.h"

#define SEQSERVE_QUOTED(name) #name
#define SEQSERVE_NAME(name) SEQSERVE_QUOTED(name)

namespace seqserve::isa {

extern const Primitives SEQSERVE_ISA = {
    SEQSERVE_NAME(SEQSERVE_ISA),
    kQueryVectors * kLanes,
    lesser<size_t>(16, kQueryVectors* kLanes),
    kInt8Vectors * kLanes,
    kSparseShare,
    normalize,
    activate,
    quantize,
    quantize_activated,
    quantize_normalized,
    multiply,
    rotate,
    attend<TileAttention, kQueryVectors>,
    quantize_keys,
    attend<Int8Attention, kInt8Vectors>,
    pool,
    count_firing,
    count_firing_int16,
    find_nearest,
    peak,
};

}  // namespace seqserve::isa
