// Tests instruction sets where Python cannot run them: under an emulator, or on
// SIMDe.
//
// Each set must agree with the portable one, which pytest holds to torch; give
// a row the same bits alone and in a batch; and sum extreme bytes exactly.
// Prints the sets that it checked.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <random>

#include "blocks/attention.h"
#include "blocks/layers.h"
#include "blocks/positions.h"
#include "blocks/rates.h"
#include "isa.h"

using namespace seqserve;
using Numbers = std::vector<float>;
using Layer = std::function<void(const Machine &, const Batch &, const float *x,
                                 float *y)>;

std::mt19937 engine;
std::deque<Numbers> kept; // whatever the layers point to

float *random_numbers(size_t count, float size, float centre = 0) {
  Numbers &numbers = kept.emplace_back(count);
  for (float &x : numbers)
    x = std::normal_distribution<float>(centre, size)(engine);
  return numbers.data();
}

// INT8 where `burst` is not 0, with weights as large as that burst allows.
Matrix random_matrix(size_t inputs, size_t outputs, size_t burst,
                     bool extreme = false) {
  const size_t columns = round_up(outputs, kColumns);
  const size_t depth =
      burst ? round_up(inputs, kBurst * kQuad) / kQuad : inputs;
  const float size = 1 / std::sqrt(float(inputs));
  float *weights = random_numbers(depth * columns, size),
        *total = random_numbers(columns, 1);
  const int top = burst ? 64 / int(burst) : 1;
  for (size_t column = 0; burst && column < columns; ++column) {
    total[column] = 0;
    for (size_t i = 0; i < depth * kQuad; ++i) {
      const int drawn = extreme ? (column % 2 ? top : -top)
                                : int(engine() % (2 * top + 1)) - top;
      const size_t word =
          (column / kPanel * depth + i / kQuad) * kPanel + column % kPanel;
      total[column] += reinterpret_cast<int8_t *>(weights + word)[i % kQuad] =
          i < inputs ? drawn : 0;
    }
  }
  const float *scale = extreme ? kept.emplace_back(columns, 1).data()
                               : random_numbers(columns, size / top);
  const float *bias = extreme ? kept.emplace_back(columns).data()
                              : random_numbers(columns, 0.2f);
  return {weights, scale, total, bias, nullptr, inputs, outputs, depth, burst};
}

void require(bool holds, const Primitives &isa, const char *name, size_t burst,
             const char *claim) {
  if (holds)
    return;
  std::fprintf(stderr, "%s, %s, burst %zu: %s\n", isa.name, name, burst, claim);
  std::exit(1);
}

// The layer maps [items][tokens][width] to the same shape, or to its start.
void check(const char *name, size_t burst, size_t width, const Layer &layer) {
  constexpr size_t kItems = 3, kTokens = 75;
  const int32_t lengths[kItems] = {70, 1, 21};
  const float *x = random_numbers(kItems * kTokens * width, 1);
  Numbers expected;
  for (const Primitives *isa : supported_isas()) {
    Numbers y(kItems * kTokens * width), alone(lengths[0] * width);
    layer({*isa}, {kItems, kTokens, lengths}, x, y.data());
    layer({*isa}, {1, size_t(lengths[0])}, x, alone.data());
    const size_t compared =
        y.back() == 0 && alone.back() == 0 ? width : alone.size();
    require(std::equal(y.begin(), y.begin() + compared, alone.begin()), *isa,
            name, burst, "a row's bits depend on its batch");
    if (expected.empty())
      expected = y;
    double error = 0, power = 0;
    for (size_t i = 0; i < y.size(); ++i) {
      error += std::pow(y[i] - expected[i], 2),
          power += std::pow(expected[i], 2);
    }
    require(std::sqrt(error / power) < (burst ? 5e-3 : 1e-6), *isa, name, burst,
            "it differs from the portable set");
  }
}

template <class Block> Layer whole(Block block) {
  return [=](const Machine &machine, const Batch &batch, const float *x,
             float *y) { block.run(machine, batch, x, y); };
}

void check_blocks(size_t width, size_t burst) {
  const auto matrix = [=](size_t in, size_t out) {
    return random_matrix(in, out, burst);
  };
  const Norm norm = {random_numbers(width, 0.2f, 1),
                     random_numbers(width, 0.2f),
                     width,
                     1e-5f,
                     false,
                     false};
  const Norm bare = {kept.emplace_back(width, 1).data(),
                     kept.emplace_back(width).data(),
                     width,
                     1e-5f,
                     width % 2 == 1,
                     true};

  check("convolution", burst, width,
        whole(Linear{matrix(3 * width, width), 3, 2, Activation::kGeluTanh}));
  check(
      "pooling", burst, width,
      [=](const Machine &machine, const Batch &batch, const float *x,
          float *y) { Pool{true, true, 0}.run(machine, batch, x, width, y); });
  const Linear filters = {random_matrix(3 * width, width, 0), 3};
  auto *weights =
      static_cast<float *>(const_cast<void *>(filters.matrix.weights));
  for (size_t i = 0; i < 3 * width * width; ++i)
    weights[i] *= float(engine() % 2); // zeros, which are skipped
  check("rates", 0, width,
        whole(FiringRates{filters, random_numbers(2 * width, 1), 2}));
  Numbers &feet = kept.emplace_back(2 * width);
  for (float &foot : feet)
    foot = float(int(engine() % 7) - 4);
  check("INT16 rates", 1, width,
        whole(FiringRates{filters, feet.data(), 2, 2}));

  if (burst) { // nearly all of its hidden units are silent
    FeedForward sparse = {{norm, false},
                          matrix(width, 530),
                          matrix(530, width),
                          Activation::kRelu};
    sparse.up.bias = random_numbers(544, 0.1f, -1.4f);
    check("sparse block", burst, width, whole(sparse));
  }

  FeedForward block = {
      {bare, false}, matrix(width, 83), matrix(83, width), Activation::kGelu};
  check("GELU block", burst, width, whole(block));
  block.residual = {norm, true}, block.activation = Activation::kRelu;
  block.up.smoothing = random_numbers(width, 0.1f, 1);
  check("ReLU block", burst, width, whole(block));

  const size_t heads = 2, head_width = width / 4 * 2 - 8,
               inner = heads * head_width;
  const auto check_attention = [&](const char *name, const auto &change) {
    AttentionBlock attention = {
        {norm, false},        matrix(width, inner),
        matrix(width, inner), matrix(width, inner),
        matrix(inner, width), {heads, head_width, 0.5f, burst != 0}};
    change(attention, attention.scoring);
    check(
        name, burst, width,
        [=](const Machine &machine, const Batch &batch, const float *x,
            float *y) { attention.run(machine, {x, batch.tokens, batch}, y); });
  };
  check_attention("dense attention",
                  [=](auto &, Scoring &scoring) { scoring.int8 = burst; });
  check_attention("window", [](AttentionBlock &attention, Scoring &scoring) {
    attention.rotary_base = 100, scoring.reach = 3, scoring.global_tokens = 2;
  });
  check_attention("relative bias", [=](auto &, Scoring &scoring) {
    scoring.bias =
        kept.emplace_back(mirror_bias(random_numbers(heads * 21, 1), heads, 10))
            .data();
    scoring.bias_reach = 10, scoring.causal = true;
  });
}

void check_extremes(size_t burst) {
  constexpr size_t kWidth = 256;
  const Linear layer = {random_matrix(kWidth, 2, burst, true)};
  const Numbers x(kWidth, 255);
  const float sum = 255.f * kWidth * 64 / burst;
  for (const Primitives *isa : supported_isas()) {
    float y[2];
    layer.run({*isa}, {1, 1}, x.data(), y);
    require(std::abs(y[0] + sum) < 1 && std::abs(y[1] - sum) < 1, *isa,
            "extremes", burst, "the sum saturates");
  }
}

int main() {
  for (const size_t burst : {size_t{0}, size_t{1}, kBurst}) {
    for (const size_t width : {37, 80})
      check_blocks(width, burst);
    if (burst)
      check_extremes(burst);
  }
  std::puts(supported_isa_names().c_str());
}
