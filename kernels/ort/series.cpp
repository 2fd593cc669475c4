// The small steps of a series classifier, which would each be many standard nodes.
// model_export/models/series.py has their bodies.
#include <cmath>

#include "ort/layers.h"

namespace seqserve::ort {
namespace {

void differences(const Call& call) {
  const Tensor x = call.input("x").expect({kFree, kFree, kFree});
  const size_t items = x.sizes[0], steps = x.sizes[1], channels = x.sizes[2];
  const float* gain = call.input("gain").expect({channels}).as<float>();
  const float* step = x.as<float>();
  float* y = call.output({items, steps, 2 * channels});
  for (size_t item = 0; item < items; ++item) {
    for (size_t t = 0; t < steps; ++t, step += channels, y += 2 * channels) {
      const float* before = t ? step - channels : step;
      for (size_t c = 0; c < channels; ++c) {
        y[c] = step[c], y[channels + c] = (step[c] - before[c]) * gain[c];
      }
    }
  }
}

void stretched_positions(const Call& call) {
  const Tensor table = call.input("table").expect({kFree, kFree});
  const size_t width = table.sizes[1];
  if (table.sizes[0] < 2) fail("table needs two rows");
  const Tensor x = call.input("x").expect({kFree, kFree, width});
  const Batch batch = call.batch(x.sizes[0], x.sizes[1]);
  const float* token = x.as<float>();
  float* y = call.output({batch.items, batch.tokens, width});
  const size_t last = table.sizes[0] - 1;
  for (size_t item = 0; item < batch.items; ++item) {
    const float end = std::max(float(batch.length(item)) - 1, 1.f);
    for (size_t t = 0; t < batch.tokens; ++t, token += width, y += width) {
      const float place = std::min(float(t) * float(last) / end, float(last));
      const size_t row = std::min(size_t(place), last - 1);
      const float *low = table.as<float>() + row * width, *high = low + width;
      const float share = place - float(row);
      for (size_t i = 0; i < width; ++i) y[i] = token[i] + (low[i] + (high[i] - low[i]) * share);
    }
  }
}

const Register registered({
    {"DifferencesV1", join({required("x"), required("gain")}),
     [](const Node&) -> Kernel { return differences; }},
    {"StretchedPositionsV1", join({required("x"), required("lengths", kInt32), required("table")}),
     [](const Node&) -> Kernel { return stretched_positions; }},
});

}  // namespace
}  // namespace seqserve::ort
