// FloorV1. Its twin is graph/classical.py.
#include "classical/window.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

Kernel floor_at_zero(const Node& node) {
  return [context = node.count("context")](const Call& call) {
    const Channels in(call, context);
    const Tensor given = call.input("forecasts");
    const size_t* sizes = given.sizes;
    const bool has_levels = given.rank != 3;
    if (has_levels) {
      given.expect({in.items, kFree, kFree, in.channels});
    } else {
      given.expect({in.items, kFree, in.channels});
    }
    const Tensor allowed = call.input("allow_negative").expect({kFree});
    const size_t stride = broadcast_stride(allowed, 0, in.items);
    double* out = has_levels ? call.output<double>(0, {sizes[0], sizes[1], sizes[2], sizes[3]})
                             : call.output<double>(0, {sizes[0], sizes[1], sizes[2]});
    const size_t size = sizes[1] * (has_levels ? sizes[2] : 1) * in.channels;  // of one item
    std::copy_n(given.as<double>(), in.items * size, out);
    for (size_t item = 0; item < in.items; ++item, out += size) {
      if (allowed.as<uint8_t>()[item * stride]) continue;
      for (size_t channel = 0; channel < in.channels; ++channel) {
        if (in.any_negative(item, channel)) continue;
        for (size_t at = channel; at < size; at += in.channels) out[at] = out[at] < 0 ? 0 : out[at];
      }
    }
  };
}

const Register registered(
    {{"FloorV1",
      {{"values", kDouble}, {"lengths", kInt32}, {"forecasts", kDouble}, {"allow_negative", kBool}},
      floor_at_zero,
      {kDouble}}});

}  // namespace
}  // namespace seqserve::ort
