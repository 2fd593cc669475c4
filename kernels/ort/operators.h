// The operators that the library registers.
#pragma once

#include <functional>

#include "ort/node.h"

namespace seqserve::ort {

using Kernel = std::function<void(const Call&)>;

struct Definition {
  const char* name;  // carries the version: a changed meaning needs a new name
  Signature inputs;
  Kernel (*create)(const Node&);
};

const std::vector<Definition>& definitions();

}  // namespace seqserve::ort
