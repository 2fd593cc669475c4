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
  std::vector<Type> outputs = {kFloat};
};

// The weights in the inputs `name`, `name`_terms and `name`_smoothing.
Matrix read_matrix(const Node&, const std::string& name, size_t inputs, size_t outputs);

// A file adds its operators to the library by defining one of these at namespace scope.
struct Register {
  explicit Register(const std::vector<Definition>& operators);
};

}  // namespace seqserve::ort
