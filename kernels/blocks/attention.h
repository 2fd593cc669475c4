// The attention layers. Callers have checked every shape. The padding of an output is zero.
#pragma once

#include "blocks/batch.h"
#include "blocks/projector.h"

namespace seqserve {

struct AttentionInputs {
  const float* x;  // [items][tokens][width]
  size_t tokens;
  Batch keys;                        // describes `memory`, or else x
  const float* memory = nullptr;     // [items][keys.tokens][width], for cross attention
  const int32_t* queries = nullptr;  // [items][picks]: only these tokens of x are computed
  size_t picks = 0;
};

struct AttentionBlock {
  Residual residual;
  Matrix query, key, value, out;
  Scoring scoring;
  float rotary_base = 0;  // 0 is no rotation

  // y is [items][picks or tokens][width].
  void run(const Machine&, const AttentionInputs&, float* y) const;
  // At each token, neighbouring items with the same group attend to each other.
  void run_across(const Machine&, const Batch&, const int32_t* groups, const float* x,
                  float* y) const;
};

// q and y are [items][queries][inner]; k and v are [items][keys.tokens][inner].
void run_attention(const Scoring&, const Machine&, const Batch& keys, size_t queries,
                   const float* q, const float* k, const float* v, float* y);

}  // namespace seqserve
