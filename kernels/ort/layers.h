// What the operators of a network's layers share.
#pragma once

#include "ort/operators.h"

namespace seqserve::ort {

inline Activation read_activation(const Node& node) {
  return Activation(node.choice("activation", {"none", "gelu", "gelu_tanh", "relu", "silu"}));
}

// x is [items, tokens, in] or [items, in], and y has the same rank.
struct TokenWise {
  Batch batch;
  const float* x;
  float* y;

  TokenWise(const Call& call, size_t in, size_t out) {
    const Tensor tensor = call.input("x");
    const size_t items = tensor.sizes[0], tokens = tensor.rank == 2 ? 1 : tensor.sizes[1];
    tensor.rank == 2 ? tensor.expect({kFree, in}) : tensor.expect({kFree, kFree, in});
    batch = call.batch(items, tokens);
    x = tensor.as<float>();
    y = tensor.rank == 2 ? call.output({items, out}) : call.output({items, tokens, out});
  }
};

inline Signature join(std::initializer_list<Signature> parts) {
  Signature all;
  for (const Signature& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

inline Signature required(const std::string& name, Type type = kFloat) {
  return {{name, type, kRequired}};
}
inline Signature optional(const std::string& name, Type type = kFloat) {
  return {{name, type, kOptional}};
}

inline Signature matrix(const std::string& name) {
  return join({required(name, kAny), required(name + "_terms"), optional(name + "_smoothing")});
}

}  // namespace seqserve::ort
