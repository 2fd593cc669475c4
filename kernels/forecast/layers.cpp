// The two operators that let a small forecaster's network do without standard nodes, each of which
// would cost a lone run as much as a block does.
#include "blocks/projector.h"
#include "forecast/window.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

// A linear layer on patches: equal pieces of each item's values, which are padded with zeros.
struct PatchLinear {
  Matrix matrix;
  size_t size, before, patches;  // an item's values, and the zeros before them

  void copy_patch(const float* item, size_t patch, float* out) const {
    const size_t start = patch * matrix.inputs, end = start + matrix.inputs;
    const size_t from = std::max(start, before), to = std::min(end, before + size);
    std::fill(out, out + (from - start), 0.f);
    std::copy(item + (from - before), item + (to - before), out + (from - start));
    std::fill(out + (to - start), out + matrix.inputs, 0.f);
  }

  // `added` has the shape of y, or with `shared`, that of one item of y. It is optional.
  void run(const Machine& machine, size_t items, const float* x, const float* added, bool shared,
           float* y) const {
    const bool padded = patches * matrix.inputs != size;
    const auto block = [&](const Machine& inner, size_t first, size_t count) {
      const ScratchRows copies(padded ? count : 0, matrix.inputs);
      const ScratchArray<size_t> places(count);
      for (size_t r = 0, item = first / patches, patch = first % patches; r < count; ++r) {
        if (padded) copy_patch(x + item * size, patch, copies.rows()[r]);
        places[r] = shared ? patch : first + r;
        if (++patch == patches) patch = 0, ++item;
      }
      const ConstRows in = padded ? copies.rows() : ConstRows{x, matrix.inputs}.from(first);
      Projector(inner, in, count, matrix.inputs)
          .apply(matrix, Rows{y, matrix.outputs}.from(first),
                 {added, matrix.outputs, places.data()});
    };
    Blocking(matrix.bytes()).each(machine, items * patches, block);
  }
};

Kernel patch_linear(const Node& node) {
  const size_t in = node.count("input_width"), out = node.count("output_width");
  const size_t size = node.count("size"), before = node.count("before", 0);
  const size_t width = node.count("width"), patches = (before + size + in - 1) / in;
  if (before >= in) fail("before must be less than input_width");
  if (out % width) fail("output_width must be a multiple of width");
  const PatchLinear layer = {read_matrix(node, "layer", in, out), size, before, patches};
  const size_t tokens = patches * out / width;
  const Tensor positions = node.constant("positions").expect({kFree, width});
  if (positions.present && positions.sizes[0] < tokens) fail("there are too few positions");
  return [=](const Call& call) {
    const Tensor x = call.input("x").expect({kFree, kFree, kFree});
    if (x.sizes[1] * x.sizes[2] != size) fail("x must have " + std::to_string(size) + " values");
    const Tensor residual = call.input("residual").expect({x.sizes[0], tokens, width});
    if (residual.present && positions.present) fail("positions cannot go with a residual");
    layer.run(call.machine, x.sizes[0], x.as<float>(),
              (positions.present ? positions : residual).as<float>(), positions.present,
              call.output({x.sizes[0], tokens, width}));
  };
}

// Each token gives three offsets for every step of its patch, then a change to the weights with
// which a step's features add to its first offset.
struct Readout {
  Matrix matrix;
  const float* fixed;  // [steps][features]: those weights
  size_t steps, features, patch;

  size_t patches() const { return (steps + patch - 1) / patch; }

  SEQSERVE_WIDE void write_patch(const float* projected, size_t item, size_t first_step,
                                 const float* future, float* y) const {
    const float* changes = projected + 3 * patch;
    const size_t count = std::min(patch, steps - first_step), at = item * steps + first_step;
    std::copy_n(projected, 3 * count, y + 3 * at);
    for (size_t i = 0; i < count; ++i) {
      const float* weights = fixed + (first_step + i) * features;
      const float* step = future + (at + i) * features;
      y[3 * (at + i)] +=
          forecast::sum(features, [&](size_t f) { return (weights[f] + changes[f]) * step[f]; });
    }
  }

  void run(const Machine& machine, size_t items, const float* x, const float* future,
           float* y) const {
    const size_t each = patches();
    const auto block = [&](const Machine& inner, size_t first, size_t count) {
      const ScratchRows projected(count, matrix.outputs);
      Projector(inner, ConstRows{x, matrix.inputs}.from(first), count, matrix.inputs)
          .apply(matrix, projected.rows());
      for (size_t row = first; row < first + count; ++row) {
        write_patch(projected.rows()[row - first], row / each, row % each * patch, future, y);
      }
    };
    Blocking(matrix.bytes()).each(machine, items * each, block);
  }
};

Kernel readout(const Node& node) {
  const size_t steps = node.count("steps"), patch = node.count("patch");
  const Tensor fixed = node.constant("fixed").expect({steps, kFree});
  const size_t features = fixed.sizes[1], width = node.count("input_width");
  const Readout layer = {read_matrix(node, "layer", width, 3 * patch + features), fixed.as<float>(),
                         steps, features, patch};
  return [=](const Call& call) {
    const Tensor x = call.input("x").expect({kFree, layer.patches(), width});
    const Tensor future = call.input("future").expect({x.sizes[0], steps, features});
    layer.run(call.machine, x.sizes[0], x.as<float>(), future.as<float>(),
              call.output({x.sizes[0], steps, 3}));
  };
}

// x and the three inputs of a matrix, then two more.
Signature after_layer(const Input& first, const Input& second) {
  return {{"x", kFloat},
          {"layer", kAny},
          {"layer_terms", kFloat},
          {"layer_smoothing", kFloat, kOptional},
          first,
          second};
}

const Register registered({
    {"PatchLinearV1",
     after_layer({"positions", kFloat, kOptional}, {"residual", kFloat, kOptional}), patch_linear},
    {"ReadoutV1", after_layer({"fixed", kFloat}, {"future", kFloat}), readout},
});

}  // namespace
}  // namespace seqserve::ort
