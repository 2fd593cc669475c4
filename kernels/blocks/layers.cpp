#include "blocks/layers.h"

#include <cstring>

namespace seqserve {
namespace {

constexpr size_t kTaskFloats = size_t{1} << 14;  // a light pass over fewer is not worth a thread

// Lays the taps of `count` steps from `first` on side by side, which makes a convolution a product.
// `Width` is a constant where steps are so narrow that a call to copy one would be most of the
// time.
template <class Width>
void unfold_steps(const Linear& layer, const float* steps, ptrdiff_t length, ptrdiff_t first,
                  ptrdiff_t count, Width width, Rows out) {
  const auto taps = ptrdiff_t(layer.taps);
  for (ptrdiff_t tap = 0; tap < taps; ++tap) {
    const ptrdiff_t start = first + (tap - taps / 2) * ptrdiff_t(layer.dilation);
    const ptrdiff_t begin = std::clamp<ptrdiff_t>(-start, 0, count);
    const ptrdiff_t end = std::clamp(length - start, begin, count);
    float* const to = out.base + tap * width;
    const size_t bytes = width * sizeof(float), stride = out.stride;
    for (ptrdiff_t r = 0; r < begin; ++r) std::memset(to + r * stride, 0, bytes);
    for (ptrdiff_t r = begin; r < end; ++r)
      std::memcpy(to + r * stride, steps + (start + r) * width, bytes);
    for (ptrdiff_t r = end; r < count; ++r) std::memset(to + r * stride, 0, bytes);
  }
}

void unfold(const Linear& layer, const Batch& batch, const float* x, size_t item, size_t first,
            size_t count, Rows out) {
  const size_t width = layer.matrix.inputs / layer.taps;
  const auto run = [&](auto size) {
    unfold_steps(layer, x + item * batch.tokens * width, batch.length(item), first, count, size,
                 out);
  };
  if (width == 1) return run(std::integral_constant<size_t, 1>{});
  if (width == 2) return run(std::integral_constant<size_t, 2>{});
  run(width);
}

}  // namespace

void Linear::run(const Machine& machine, const Batch& batch, const float* x, float* y) const {
  const RealRows real(batch);
  batch.clear_padding(y, matrix.outputs);
  Blocking blocking(matrix.bytes());
  if (matrix.bytes() <= 4096) blocking.rows *= 2;  // or a task would cost less than its dispatch
  blocking.each(machine, real.count, [&](const Machine& inner, size_t first, size_t count) {
    const ScratchRows unfolded(taps > 1 ? count : 0, matrix.inputs);
    for (size_t r = 0; taps > 1 && r < count;) {
      const size_t item = real[first + r] / batch.tokens, step = real[first + r] % batch.tokens;
      const size_t size = std::min(count - r, batch.length(item) - step);
      unfold(*this, batch, x, item, step, size, unfolded.rows().from(r));
      r += size;
    }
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
