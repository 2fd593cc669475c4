#include "blocks/projector.h"

namespace seqserve {

Projector::Projector(const Machine& machine, ConstRows input, size_t rows, size_t width,
                     const Norm* norm)
    : machine_(machine),
      input_(input),
      rows_(rows),
      width_(width),
      norm_(norm),
      floats_(norm || input.index ? rows : 0, width),
      level_stride_(row_bytes(width)),
      levels_(rows * (level_stride_ + 2 * sizeof(float))) {}

Projector::Projector(const Machine& machine, Rows input, size_t rows, size_t width,
                     Activation activation)
    : Projector(machine, input, rows, width) {
  activation_ = activation;
  activated_ = input;
}

Operand Projector::stage(const Matrix& matrix) {
  uint8_t* levels = levels_.as<uint8_t>();
  float *steps = reinterpret_cast<float*>(levels + rows_ * level_stride_), *zeros = steps + rows_;
  const bool quantized = matrix.quantized();
  const bool round = quantized && (!rounded_for_ || rounded_for_->smoothing != matrix.smoothing);
  const bool gather = !quantized && !norm_ && input_.index;  // a product reads evenly spaced rows
  const Rows own = floats_.rows();
  const ConstRows ready = norm_ || gather ? ConstRows(own) : input_;

  if (round || gather || norm_ || activation_ != Activation::kNone) {
    const Primitives& isa = machine_.isa;
    machine_.each_piece(rows_, kStrip, [&](size_t first, size_t count) {
      isa.activate(activation_, quantized, activated_.from(first), count, width_);
      if (norm_) isa.normalize(*norm_, input_.from(first), own.from(first), count);
      for (size_t r = first; gather && r < first + count; ++r) {
        std::copy_n(input_[r], width_, own[r]);
      }
      const Levels to = {levels + first * level_stride_, level_stride_, steps + first,
                         zeros + first};
      if (round) isa.quantize(ready.from(first), matrix.smoothing, to, count, width_);
    });
  }
  input_ = ready, norm_ = nullptr, activation_ = Activation::kNone;
  if (round) rounded_for_ = &matrix;
  if (quantized) return {levels, level_stride_, steps, zeros};
  return {ready.base, ready.stride * sizeof(float), nullptr, nullptr};
}

void Projector::apply(const Matrix& matrix, Rows out, ConstRows residual) {
  const Operand input = stage(matrix);
  const size_t columns = machine_.parallel_for ? kColumns : matrix.outputs;
  machine_.each_piece(matrix.outputs, columns, [&](size_t first, size_t count) {
    machine_.isa.multiply({input, rows_, &matrix, first, first + count, out, residual});
  });
}

void Residual::after(const Machine& machine, Rows y, size_t rows) const {
  if (!post_norm) return;
  machine.each_piece(rows, kStrip, [&](size_t first, size_t count) {
    machine.isa.normalize(norm, y.from(first), y.from(first), count);
  });
}

}  // namespace seqserve
