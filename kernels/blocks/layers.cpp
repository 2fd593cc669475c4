#include "blocks/layers.h"

namespace seqserve {
namespace {

constexpr size_t kTaskFloats = size_t{1} << 14;  // a light pass over fewer is not worth a thread

// Lays the taps of some rows side by side, which makes a convolution a product.
void unfold(const Linear& layer, const Batch& batch, const RealRows& real, const float* x,
            size_t first, size_t count, Rows out) {
  const auto width = ptrdiff_t(layer.matrix.inputs / layer.taps), gap = ptrdiff_t(layer.dilation);
  const auto taps = ptrdiff_t(layer.taps);
  for (size_t r = 0; r < count;) {
    const size_t item = real[first + r] / batch.tokens;
    const float* steps = x + item * batch.tokens * width;
    const auto length = ptrdiff_t(batch.length(item));
    auto step = ptrdiff_t(real[first + r] % batch.tokens);
    for (; step < length && r < count; ++step, ++r) {
      float* to = out[r];
      ptrdiff_t at = step - taps / 2 * gap;
      if (gap == 1 && at >= 0 && at + taps <= length) {
        std::copy_n(steps + at * width, taps * width, to);
        continue;
      }
      for (ptrdiff_t tap = 0; tap < taps; ++tap, at += gap, to += width) {
        const bool inside = at >= 0 && at < length;
        if (width == 1) {
          *to = inside ? steps[at] : 0;
        } else if (inside) {
          std::copy_n(steps + at * width, width, to);
        } else {
          std::fill_n(to, width, 0.f);
        }
      }
    }
  }
}

}  // namespace

void Linear::run(const Machine& machine, const Batch& batch, const float* x, float* y) const {
  const RealRows real(batch);
  batch.clear_padding(y, matrix.outputs);
  Blocking blocking(matrix.bytes());
  if (matrix.bytes() <= 4096) blocking.rows *= 2;  // or a task would cost less than its dispatch
  blocking.each(machine, real.count, [&](const Machine& inner, size_t first, size_t count) {
    const ScratchRows unfolded(taps > 1 ? count : 0, matrix.inputs);
    if (taps > 1) unfold(*this, batch, real, x, first, count, unfolded.rows());
    const ScratchArray<size_t> steps(positions ? count : 0);
    for (size_t r = 0, step = 0; positions && r < count; ++r) {
      const bool follows = r && real[first + r] == real[first + r - 1] + 1;
      steps[r] = step =
          follows && step + 1 < batch.tokens ? step + 1 : real[first + r] % batch.tokens;
    }
    const ConstRows in = taps > 1 ? unfolded.rows() : real.of(x, matrix.inputs).from(first);
    const Rows out = real.of(y, matrix.outputs).from(first);
    Projector(inner, in, count, matrix.inputs)
        .apply(matrix, out, {positions, matrix.outputs, steps.data()});
    inner.isa.activate(activation, false, out, count, matrix.outputs);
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
  const size_t task = kTaskFloats / std::max<size_t>(size * width, 1) + 1;
  machine.each_piece(batch.items * each, task, [&](size_t first, size_t count) {
    for (size_t run = first; run < first + count; ++run) {
      const size_t item = run / each, start = run % each * size, length = batch.length(item);
      float* out = y + run * output_width(width);
      if (start >= length) {
        std::fill_n(out, output_width(width), 0.f);
        continue;
      }
      machine.isa.pool(x + (item * batch.tokens + start) * width, std::min(size, length - start),
                       width, mean ? out : nullptr, max ? out + mean * width : nullptr);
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
