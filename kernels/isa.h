// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "primitives.h"

namespace seqserve {

// The sets that both this build and this CPU have, the fastest last.
const std::vector<const Primitives*>& supported_isas();

// Their names, separated by spaces.
const std::string& supported_isa_names();

// The one that SEQSERVE_ISA names, or else the fastest. Throws if it names no supported set.
const Primitives& active_isa();

}  // namespace seqserve
