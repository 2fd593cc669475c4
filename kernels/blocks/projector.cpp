#include "blocks/projector.h"

#include <cstring>

namespace seqserve {
namespace {

constexpr size_t kNarrowestSparse = 512;  // only large models leave most of their units silent

// Lists the quads in use of `rows` rows of levels, and adds the list to `input` unless there are
// more than `most`. `quads` has room for one more row than that.
void list_quads(Operand& input, size_t rows, size_t width, size_t most, UsedQuad* quads,
                size_t* ends) {
  size_t count = 0;
  for (size_t r = 0; r < rows; ++r) {
    const uint8_t* row = static_cast<const uint8_t*>(input.data) + r * input.stride;
    for (size_t at = 0; at < width; at += kQuad) {
      uint32_t levels;
      std::memcpy(&levels, row + at, kQuad);
      quads[count] = {uint32_t(at / kQuad * kLine), levels};
      count += levels != 0;
    }
    if (count > most) return;
    ends[r] = count;
  }
  input.quads = quads, input.quad_ends = ends;
}

}  // namespace

Projector::Projector(const Machine& machine, ConstRows input, size_t rows, size_t width,
                     const Norm* norm)
    : machine_(machine),
      input_(input),
      rows_(rows),
      width_(width),
      norm_(norm),
      floats_(norm ? rows : 0, width),
      level_stride_(row_bytes(width)),
      levels_(rows * (level_stride_ + 2 * sizeof(float))) {}

Projector::Projector(const Machine& machine, Rows input, size_t rows, size_t width,
                     Activation activation)
    : Projector(machine, input, rows, width) {
  activation_ = activation;
  activated_ = input;
}

void Projector::prepare_strip(size_t first, size_t count) const {
  machine_.isa.activate(activation_, false, activated_.from(first), {}, count, width_);
  if (norm_) machine_.isa.normalize(*norm_, input_.from(first), floats_.rows().from(first), count);
}

Operand Projector::floats() {
  if (norm_ || activation_ != Activation::kNone) {
    machine_.each_piece(rows_, piece(),
                        [&](size_t first, size_t count) { prepare_strip(first, count); });
  }
  if (norm_) input_ = floats_.rows();
  norm_ = nullptr, activation_ = Activation::kNone;
  return {input_.base, input_.stride * sizeof(float), nullptr, nullptr, input_.index};
}

Operand Projector::levels(const Matrix& matrix) {
  uint8_t* data = levels_.as<uint8_t>();
  float* steps = reinterpret_cast<float*>(data + rows_ * level_stride_);
  const Levels all = {data, level_stride_, steps, steps + rows_};
  const float* smoothing = matrix.smoothing;
  if (!quantized_for_ || quantized_for_->smoothing != smoothing) {
    const Primitives& isa = machine_.isa;
    const bool normalize = norm_ && (smoothing || !norm_->bare);
    const ConstRows ready = normalize ? floats_.rows() : input_;
    machine_.each_piece(rows_, normalize ? kStrip : piece(), [&](size_t first, size_t count) {
      const Levels out = all.from(first);
      if (normalize) prepare_strip(first, count);
      if (activation_ != Activation::kNone) {
        isa.quantize_activated(activation_, activated_.from(first), smoothing, out, count, width_);
      } else if (norm_ && !normalize) {
        isa.quantize_normalized(*norm_, ready.from(first), out, count);
      } else {
        isa.quantize(ready.from(first), smoothing, out, count, width_);
      }
    });
    if (normalize) input_ = ready, norm_ = nullptr;
    quantized_for_ = &matrix;
  }
  return {all.data, all.stride, all.step, all.zero};
}

void Projector::apply(const Matrix& matrix, Rows out, ConstRows residual) {
  Operand input = matrix.quantized() ? levels(matrix) : floats();
  const bool rectified =
      matrix.quantized() && activation_ == Activation::kRelu && width_ >= kNarrowestSparse;
  const size_t most = rectified ? size_t(machine_.isa.sparse_share * rows_ * matrix.depth) : 0;
  const ScratchArray<UsedQuad> quads(most ? most + matrix.depth : 0);
  const ScratchArray<size_t> ends(most ? rows_ : 0);
  if (most) list_quads(input, rows_, width_, most, quads.data(), ends.data());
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
