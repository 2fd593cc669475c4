// The operators of a Transformer. Each checks its weights once, when the session loads, and its
// other inputs on each run. model_export/graph/cpu.py writes the nodes, and graph.py beside it says
// what they compute.
#include "ort/layers.h"

#include "blocks/attention.h"
#include "blocks/layers.h"
#include "blocks/positions.h"

namespace seqserve::ort {

namespace {

Norm read_norm(const Node& node) {
  const Tensor terms = node.constant("norm").expect({2, kFree});
  const size_t width = terms.sizes[1];
  if (!width) fail("norm is empty");
  const float* gain = terms.as<float>();
  const float* shift = gain + width;
  const bool bare = std::all_of(gain, shift, [](float x) { return x == 1; }) &&
                    std::all_of(shift, shift + width, [](float x) { return x == 0; });
  return {gain, shift, width, node.number("epsilon"), node.flag("rms"), bare};
}

AttentionBlock read_attention(const Node& node) {
  AttentionBlock block;
  block.residual = {read_norm(node), node.flag("post_norm")};
  block.scoring = {node.count("heads"), node.count("head_width"), node.number("scale")};
  const size_t width = block.residual.norm.width;
  const size_t inner = block.scoring.heads * block.scoring.head_width;
  block.query = read_matrix(node, "query", width, inner);
  block.key = read_matrix(node, "key", width, inner);
  block.value = read_matrix(node, "value", width, inner);
  block.out = read_matrix(node, "out", inner, width);
  block.scoring.fast = block.out.quantized();
  // Equal smoothing at one address lets the three layers share their quantized input.
  const float* shared = block.value.smoothing;
  for (const float** smoothing : {&block.query.smoothing, &block.key.smoothing}) {
    if (shared && *smoothing && std::equal(shared, shared + width, *smoothing)) *smoothing = shared;
  }
  return block;
}

Kernel norm(const Node& node) {
  return [layer = read_norm(node)](const Call& call) {
    const TokenWise data(call, layer.width, layer.width);
    run_norm(layer, call.machine, data.batch, data.x, data.y);
  };
}

Kernel pool(const Node& node) {
  const size_t mode = node.choice("mode", {"mean", "max", "mean_max"});
  return [layer = Pool{mode != 1, mode != 0, node.count("span", 0)}](const Call& call) {
    const Tensor x = call.input("x").expect({kFree, kFree, kFree});
    const Batch batch = call.batch(x.sizes[0], x.sizes[1]);
    const size_t out = layer.output_width(x.sizes[2]);
    float* y = layer.span ? call.output({batch.items, layer.runs(batch.tokens), out})
                          : call.output({batch.items, out});
    if (out) layer.run(call.machine, batch, x.as<float>(), x.sizes[2], y);
  };
}

Kernel feed_forward(const Node& node) {
  const Residual residual = {read_norm(node), node.flag("post_norm")};
  const size_t width = residual.norm.width, hidden = node.count("hidden_width");
  const FeedForward block = {residual, read_matrix(node, "up", width, hidden),
                             read_matrix(node, "down", hidden, width), read_activation(node)};
  return [=](const Call& call) {
    const TokenWise data(call, width, width);
    block.run(call.machine, data.batch, data.x, data.y);
  };
}

AttentionInputs read_attention_inputs(const Call& call, size_t width) {
  const Tensor x = call.input("x").expect({kFree, kFree, width});
  const size_t items = x.sizes[0], tokens = x.sizes[1];
  const Tensor memory = call.input("memory").expect({items, kFree, width});
  const Tensor queries = call.input("queries").expect({items, kFree});
  for (size_t i = 0; i < items * queries.sizes[1]; ++i) {
    const int32_t position = queries.as<int32_t>()[i];
    if (position < 0 || size_t(position) >= tokens) {
      fail("queries holds " + std::to_string(position) + ", but x has " + std::to_string(tokens) +
           " tokens");
    }
  }
  const Batch keys = call.batch(items, memory.present ? memory.sizes[1] : tokens);
  return {x.as<float>(), tokens, keys, memory.as<float>(), queries.as<int32_t>(), queries.sizes[1]};
}

Kernel attention_block(const Node& node) {
  AttentionBlock block = read_attention(node);
  Scoring& scoring = block.scoring;
  scoring.causal = node.flag("causal");
  if (const size_t window = node.count("window", 0)) {
    scoring.reach = int32_t(window / 2);
    scoring.global_tokens = int32_t(node.count("global_tokens", 0));
  }
  block.rotary_base = node.number("rotary_base");
  if (block.rotary_base && scoring.head_width % 2) fail("rotation needs an even head_width");

  std::shared_ptr<const std::vector<float>> bias;
  if (const Tensor table = node.constant("bias").expect({scoring.heads, kFree}); table.present) {
    if (table.sizes[1] % 2 == 0) fail("bias must have an odd number of distances");
    bias = std::make_shared<const std::vector<float>>(
        mirror_bias(table.as<float>(), scoring.heads, table.sizes[1] / 2));
    scoring.bias = bias->data(), scoring.bias_reach = int32_t(table.sizes[1] / 2);
  }
  // Stored graphs call this attribute "rounded".
  scoring.int8 = node.has("rounded") && node.flag("rounded");
  if (scoring.int8 &&
      (scoring.causal || scoring.reach >= 0 || scoring.bias || scoring.head_width > 256)) {
    fail("only dense attention without a bias, in heads up to 256 wide, can be quantized");
  }
  return [block, bias](const Call& call) {
    const size_t width = block.residual.norm.width;
    const AttentionInputs inputs = read_attention_inputs(call, width);
    float* y =
        call.output({inputs.keys.items, inputs.queries ? inputs.picks : inputs.tokens, width});
    block.run(call.machine, inputs, y);
  };
}

Kernel disentangled_block(const Node& node) {
  AttentionBlock block = read_attention(node);
  Scoring& scoring = block.scoring;
  const Tensor keys = node.constant("distance_keys");
  const size_t distances = keys.expect({scoring.heads, scoring.head_width, kFree}).sizes[2];
  if (distances % 2 == 0) fail("distance_keys must have an odd number of distances");
  scoring.distance_keys = keys.as<float>(), scoring.distance_side = distances / 2;
  scoring.distance_queries = node.constant("distance_queries")
                                 .expect({scoring.heads, scoring.head_width, distances})
                                 .as<float>();
  return [block](const Call& call) {
    const size_t width = block.residual.norm.width;
    const AttentionInputs inputs = read_attention_inputs(call, width);
    if (inputs.picks > 1) fail("queries must hold one position for each item");
    if (inputs.tokens + kBiasMargin > block.scoring.distance_side) {
      fail("x has " + std::to_string(inputs.tokens) + " tokens, too many for distance_keys");
    }
    float* y =
        call.output({inputs.keys.items, inputs.queries ? inputs.picks : inputs.tokens, width});
    block.run(call.machine, inputs, y);
  };
}

Kernel channel_block(const Node& node) {
  return [block = read_attention(node)](const Call& call) {
    const size_t width = block.residual.norm.width;
    const Tensor x = call.input("x").expect({kFree, kFree, width});
    const Batch batch = call.batch(x.sizes[0], x.sizes[1]);
    const int32_t* groups = call.input("groups").expect({batch.items}).as<int32_t>();
    float* y = call.output({batch.items, batch.tokens, width});
    block.run_across(call.machine, batch, groups, x.as<float>(), y);
  };
}

Kernel attention(const Node& node) {
  return [heads = node.count("heads"), scale = node.number("scale")](const Call& call) {
    const Tensor q = call.input("q").expect({kFree, kFree, kFree});
    const size_t items = q.sizes[0], queries = q.sizes[1], inner = q.sizes[2];
    if (!inner || inner % heads) fail("the width of q must be a multiple of heads");
    const Tensor k = call.input("k").expect({items, kFree, inner});
    const Tensor v = call.input("v").expect({items, k.sizes[1], inner});
    const Batch keys = call.batch(items, k.sizes[1]);
    run_attention({heads, inner / heads, scale}, call.machine, keys, queries, q.as<float>(),
                  k.as<float>(), v.as<float>(), call.output({items, queries, inner}));
  };
}

std::vector<Definition> define() {
  const Signature lengths = optional("lengths", kInt32), key_mask = optional("key_mask", kBool);
  const Signature padded = join({required("x"), lengths}), block = join({padded, required("norm")});
  const Signature projecting =
      join({block, matrix("query"), matrix("key"), matrix("value"), matrix("out")});
  const Signature attending = join({projecting, key_mask});
  return {
      {"NormV1", block, norm},
      {"PoolV1", padded, pool},
      {"FeedForwardBlockV1", join({block, matrix("up"), matrix("down")}), feed_forward},
      {"AttentionBlockV1",
       join({attending, optional("bias"), optional("memory"), optional("queries", kInt32)}),
       attention_block},
      {"DisentangledBlockV1",
       join({projecting, required("distance_keys"), required("distance_queries"),
             optional("queries", kInt32)}),
       disentangled_block},
      {"ChannelBlockV1", join({attending, required("groups", kInt32)}), channel_block},
      {"AttentionV1", join({required("q"), required("k"), required("v"), lengths, key_mask}),
       attention},
  };
}

const Register registered(define());

}  // namespace
}  // namespace seqserve::ort
