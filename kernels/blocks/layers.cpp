#include "blocks/layers.h"

namespace seqserve {
namespace {

constexpr size_t kTaskFloats = size_t{1} << 14;  // a light pass over fewer is not worth a thread

// The windows of a block's steps, as overlapping rows, which makes a convolution a product.
//
// Steps that lie one dilation apart are copied side by side, with zeros beyond an item's ends. So
// most steps are copied once, however many taps read them.
class Windows {
 public:
  Windows(const Linear& layer, const Batch& batch, const float* x, const RealRows& real,
          size_t first, size_t count)
      : width_(layer.matrix.inputs / layer.taps),
        steps_(count * (layer.taps + 1) * width_),
        starts_(count) {
    const size_t dilation = layer.dilation, half = layer.taps / 2;
    for (size_t r = 0, size, copied = 0; r < count; r += size) {
      const size_t item = real[first + r] / batch.tokens, begin = real[first + r] % batch.tokens;
      const size_t length = batch.length(item);
      size = std::min(count - r, length - begin);
      const size_t phases = std::min(dilation, size), own = (size + dilation - 1) / dilation;
      const size_t height = own + 2 * half;
      for (size_t i = 0, row = 0; row < own; ++row) {
        for (size_t phase = 0; phase < phases && i < size; ++phase) {
          starts_[r + i++] = copied + phase * height + row;
        }
      }
      for (size_t row = 0, run = 1; row < height; row += run) {
        for (size_t phase = 0; phase < phases; ++phase) {
          const size_t step = begin + phase + (row - half) * dilation;  // or wraps far past the end
          run = step < length && dilation == 1 ? std::min(height - row, length - step) : 1;
          float* to = &steps_[(copied + phase * height + row) * width_];
          step < length ? std::copy_n(x + (item * batch.tokens + step) * width_, run * width_, to)
                        : std::fill_n(to, width_, 0.f);
        }
      }
      copied += phases * height;
    }
  }

  ConstRows rows() const { return {steps_.data(), width_, starts_.data()}; }

 private:
  const size_t width_;
  const ScratchArray<float> steps_;
  const ScratchArray<size_t> starts_;
};

}  // namespace

void Linear::run(const Machine& machine, const Batch& batch, const float* x, float* y) const {
  const RealRows real(batch);
  batch.clear_padding(y, matrix.outputs);
  Blocking blocking(matrix.bytes());
  if (matrix.bytes() <= 4096) blocking.rows *= 2;  // or a task would cost less than its dispatch
  blocking.each(machine, real.count, [&](const Machine& inner, size_t first, size_t count) {
    const Windows windows(*this, batch, x, real, first, taps > 1 ? count : 0);
    const ScratchArray<size_t> steps(positions ? count : 0);
    for (size_t r = 0, step = 0; positions && r < count; ++r) {
      const bool follows = r && real[first + r] == real[first + r - 1] + 1;
      steps[r] = step =
          follows && step + 1 < batch.tokens ? step + 1 : real[first + r] % batch.tokens;
    }
    const ConstRows in = taps > 1 ? windows.rows() : real.of(x, matrix.inputs).from(first);
    const Rows out = real.of(y, matrix.outputs).from(first);
    Projector(inner, in, count, matrix.inputs)
        .apply(matrix, out, {positions, matrix.outputs, steps.data()});
    const ConstRows added = residual ? real.of(residual, matrix.outputs).from(first) : ConstRows{};
    inner.isa.activate(activation, false, out, added, count, matrix.outputs);
  });
}

void HeadLinear::run(const Machine& machine, size_t items, const float* x, float* y) const {
  const size_t inputs = matrix.inputs;
  machine.alone_unless(Blocking(matrix.bytes() * items).wide).each(heads, [&](size_t head) {
    const size_t column = head * round_up(outputs, kColumns);
    Matrix own = matrix;
    own.weights = static_cast<const uint8_t*>(matrix.weights) + column * matrix.depth * kQuad;
    own.scale += column, own.total += column, own.bias += column, own.outputs = outputs;
    const Machine inner = machine.alone();
    inner.each_piece(items, kMostRows, [&](size_t first, size_t count) {
      const size_t row = first * heads + head;
      Projector(inner, {x + row * inputs, heads * inputs}, count, inputs)
          .apply(own, {y + row * outputs, heads * outputs});
    });
  });
}

void FeedForward::run(const Machine& machine, const Batch& batch, const float* x, float* y) const {
  const RealRows real(batch);
  const size_t width = up.inputs;
  batch.clear_padding(y, width);
  const Blocking blocking(up.bytes() + down.bytes());
  blocking.each(machine, real.count, [&](const Machine& inner, size_t first, size_t count) {
    const ConstRows in = real.of(x, width).from(first);
    const Rows out = real.of(y, width).from(first);
    const ScratchRows hidden(count, up.outputs);
    Projector(inner, in, count, width, residual.before()).apply(up, hidden.rows());
    Projector(inner, hidden.rows(), count, up.outputs, activation).apply(down, out, in);
    residual.after(inner, out, count);
  });
}

void Pool::run(const Machine& machine, const Batch& batch, const float* x, size_t width,
               float* y) const {
  const size_t size = span ? span : batch.tokens, each = runs(batch.tokens);
  const size_t task = kTaskFloats / std::max<size_t>(batch.tokens * width, 1) + 1,
               row = output_width(width);
  machine.each_piece(batch.items, task, [&](size_t first, size_t count) {
    for (size_t item = first; item < first + count; ++item) {
      const size_t length = batch.length(item), real = length ? runs(length) : 0;
      float* out = y + item * each * row;
      machine.isa.pool(x + item * batch.tokens * width, length, size, width, mean, max, out);
      std::fill(out + real * row, out + each * row, 0.f);
    }
  });
}

void run_norm(const Norm& norm, const Machine& machine, const Batch& batch, const float* x,
              float* y) {
  const RealRows real(batch);
  batch.clear_padding(y, norm.width);
  const size_t task = round_up(kTaskFloats / norm.width + 1, kStrip);
  machine.each_piece(real.count, task, [&](size_t first, size_t count) {
    machine.isa.normalize(norm, real.of(x, norm.width).from(first),
                          real.of(y, norm.width).from(first), count);
  });
}

}  // namespace seqserve
