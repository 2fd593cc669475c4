// Compiled once per instruction set: SEQSERVE_ISA names it, and SEQSERVE_LAYER is its vector layer.
#include SEQSERVE_LAYER

#include "tiles/attention.h"
#include "tiles/gemm.h"
#include "tiles/rows.h"

#define SEQSERVE_QUOTED(name) #name
#define SEQSERVE_NAME(name) SEQSERVE_QUOTED(name)

namespace seqserve::isa {

extern const Primitives SEQSERVE_ISA = {
    SEQSERVE_NAME(SEQSERVE_ISA),
    kQueryVectors * kLanes,
    lesser<size_t>(16, kQueryVectors* kLanes),
    normalize,
    activate,
    quantize,
    multiply,
    rotate,
    attend<>,
    pool,
    peak,
};

}  // namespace seqserve::isa
