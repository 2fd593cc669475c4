// One block of rows on its way through linear layers.
#pragma once

#include "blocks/machine.h"

namespace seqserve {

constexpr size_t kStrip = 16;  // rows that are normalised and quantized while they are in the cache

class Projector {
 public:
  // The rows as they are, or after `norm` if it is not null.
  Projector(const Machine&, ConstRows input, size_t rows, size_t width, const Norm* norm = nullptr);
  // The rows after an activation, which overwrites them. They serve one layer only.
  Projector(const Machine&, Rows input, size_t rows, size_t width, Activation);

  // out = rows x matrix + bias + residual. Layers that quantize the rows alike share that work.
  void apply(const Matrix&, Rows out, ConstRows residual = {});

 private:
  size_t piece() const { return machine_.parallel_for || width_ > 256 ? kStrip : rows_; }
  void prepare_strip(size_t first, size_t count) const;
  Operand floats();
  Operand levels(const Matrix&);

  const Machine& machine_;
  ConstRows input_;
  const size_t rows_, width_;
  const Norm* norm_;                           // until it has been applied
  Activation activation_ = Activation::kNone;  // likewise
  Rows activated_;
  const ScratchRows floats_;
  const size_t level_stride_;
  const Scratch levels_;
  const Matrix* quantized_for_ = nullptr;
};

// The norm of a residual block, which comes before its layers or after its sum.
struct Residual {
  Norm norm;
  bool post_norm;

  const Norm* before() const { return post_norm ? nullptr : &norm; }
  void after(const Machine&, Rows y, size_t rows) const;
};

}  // namespace seqserve
