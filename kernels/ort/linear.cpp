// The operators that are one matrix each: linear layers, convolutions and the filter bank.
#include <cmath>

#include "blocks/rates.h"
#include "ort/layers.h"

namespace seqserve::ort {

constexpr size_t kDeepestInt8 = size_t{1} << 16;  // 255 * 127 times this fits in an int32

Matrix read_matrix(const Node& node, const std::string& name, size_t inputs, size_t outputs) {
  const size_t columns = round_up(outputs, kColumns);
  const Tensor weights = node.constant(name);
  size_t depth = inputs, burst = 0;
  if (weights.type == kInt8) {
    if (inputs > kDeepestInt8) fail(name + " has too many inputs for INT8");
    depth = round_up(inputs, kBurst * kQuad) / kQuad;
    burst = weights.sizes[2] == 1 ? 1 : kBurst;
    weights.expect({columns / kPanel, depth / burst, burst, kPanel, kQuad});
  } else if (weights.type == kFloat) {
    weights.expect({columns / kPanel, inputs, kPanel});
  } else {
    fail(name + " must be int8 or float32");
  }
  const float* terms = node.constant(name + "_terms").expect({3, columns}).as<float>();
  const float* smoothing = node.constant(name + "_smoothing").expect({inputs}).as<float>();
  return {weights.data, terms, terms + columns, terms + 2 * columns, smoothing, inputs, outputs,
          depth,        burst};
}

namespace {

Linear read_linear(const Node& node) {
  const size_t taps = node.count("taps");
  if (taps % 2 == 0) fail("taps must be odd");
  return {read_matrix(node, "layer", taps * node.count("input_width"), node.count("output_width")),
          taps, node.count("dilation")};
}

Kernel firing_rates(const Node& node, size_t ramp) {
  const Linear filters = read_linear(node);
  const Tensor thresholds = node.constant("thresholds").expect({kFree, filters.matrix.outputs});
  if (filters.matrix.quantized()) fail("layer must be float32");
  const size_t levels = thresholds.sizes[0];
  const FiringRates layer(filters, thresholds.as<float>(), levels, ramp);
  return [=](const Call& call) {
    const Tensor x = call.input("x").expect({kFree, kFree, filters.matrix.inputs / filters.taps});
    const Batch batch = call.batch(x.sizes[0], x.sizes[1]);
    layer.run(call.machine, batch, x.as<float>(),
              call.output({batch.items, levels * filters.matrix.outputs}));
  };
}

Kernel rates(const Node& node) { return firing_rates(node, 0); }

Kernel int16_rates(const Node& node) {
  const size_t ramp = node.count("ramp");
  if (ramp > kFinestRamp) fail("ramp must be at most " + std::to_string(kFinestRamp));
  const Tensor thresholds = node.constant("thresholds").expect({kFree, kFree});
  const float* first = thresholds.as<float>();
  const auto fits = [=](float x) { return x == std::floor(x) && std::abs(x) + ramp <= INT16_MAX; };
  if (!std::all_of(first, first + thresholds.sizes[0] * thresholds.sizes[1], fits)) {
    fail("thresholds must be whole numbers that fit 16 bits");
  }
  return firing_rates(node, ramp);
}

Kernel linear(const Node& node) {
  Linear layer = read_linear(node);
  const size_t in = layer.matrix.inputs / layer.taps, out = layer.matrix.outputs;
  const Tensor positions = node.constant("positions").expect({kFree, out});
  layer.activation = read_activation(node), layer.positions = positions.as<float>();
  if (positions.present && layer.activation != Activation::kNone) {
    fail("positions cannot follow an activation");
  }
  return [=](const Call& call) {
    const TokenWise data(call, in, out);
    if (positions.present && data.batch.tokens > positions.sizes[0]) {
      fail("x has " + std::to_string(data.batch.tokens) + " tokens, but there are only " +
           std::to_string(positions.sizes[0]) + " positions");
    }
    layer.run(call.machine, data.batch, data.x, data.y);
  };
}

Kernel residual_linear(const Node& node) {
  Linear layer = read_linear(node);
  layer.activation = read_activation(node);
  return [=](const Call& call) {
    const size_t in = layer.matrix.inputs / layer.taps, out = layer.matrix.outputs;
    const Tensor x = call.input("x").expect({kFree, kFree, in});
    const Batch batch = call.batch(x.sizes[0], x.sizes[1]);
    Linear adding = layer;
    adding.residual = call.input("residual").expect({batch.items, batch.tokens, out}).as<float>();
    adding.run(call.machine, batch, x.as<float>(), call.output({batch.items, batch.tokens, out}));
  };
}

Kernel head_linear(const Node& node) {
  const size_t heads = node.count("heads"), in = node.count("input_width");
  const size_t out = node.count("output_width");
  const HeadLinear layer = {read_matrix(node, "layer", in, heads * round_up(out, kColumns)), heads,
                            out};
  return [=](const Call& call) {
    const Tensor x = call.input("x").expect({kFree, heads, in});
    layer.run(call.machine, x.sizes[0], x.as<float>(), call.output({x.sizes[0], heads, out}));
  };
}

std::vector<Definition> define() {
  const Signature layer = join({required("x"), optional("lengths", kInt32), matrix("layer")});
  return {
      {"LinearV1", join({layer, optional("positions")}), linear},
      {"ResidualLinearV1", join({layer, required("residual")}), residual_linear},
      {"HeadLinearV1", join({required("x"), matrix("layer")}), head_linear},
      {"RatesV1", join({layer, required("thresholds")}), rates},
      {"Int16RatesV1", join({layer, required("thresholds")}), int16_rates},
  };
}

const Register registered(define());

}  // namespace
}  // namespace seqserve::ort
