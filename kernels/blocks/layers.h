// The layers that treat tokens one by one, or nearly: x is [items][tokens][width] throughout.
// Callers have checked every shape. The padding of an output is set to zero.
#pragma once

#include "blocks/batch.h"
#include "blocks/projector.h"

namespace seqserve {

// With several taps it is a convolution, with zeros beyond each item's own ends.
struct Linear {
  Matrix matrix;  // its inputs are [taps][width]
  size_t taps = 1, dilation = 1;
  Activation activation = Activation::kNone;
  const float* positions = nullptr;  // [tokens][outputs], added where there is no activation
  const float* residual = nullptr;   // shaped like y, and added after the activation

  void run(const Machine&, const Batch&, const float* x, float* y) const;
};

// A linear layer for each head: x is [items][heads][inputs], and y [items][heads][outputs].
struct HeadLinear {
  Matrix matrix;  // the heads side by side, each padded to a multiple of kColumns
  size_t heads, outputs;

  void run(const Machine&, size_t items, const float* x, float* y) const;
};

struct FeedForward {
  Residual residual;
  Matrix up, down;
  Activation activation;

  void run(const Machine&, const Batch&, const float* x, float* y) const;
};

// The mean, the maximum, or both side by side, of each run of `span` real tokens.
struct Pool {
  bool mean, max;
  size_t span;  // 0 is the whole item

  size_t runs(size_t tokens) const { return span ? (tokens + span - 1) / span : 1; }
  size_t output_width(size_t width) const { return (mean + max) * width; }
  void run(const Machine&, const Batch&, const float* x, size_t width, float* y) const;
};

void run_norm(const Norm&, const Machine&, const Batch&, const float* x, float* y);

}  // namespace seqserve
