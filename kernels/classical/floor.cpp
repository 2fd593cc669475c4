// FloorV1. Its twin is graph/classical.py.
#include "classical/window.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace classical;

// Copies each item's `size` forecasts, and lifts those that may not be negative.
SEQSERVE_WIDE void floor_items(const Channels& in, const uint8_t* allowed, size_t stride,
                               size_t size, const double* given, double* out) {
  const size_t channels = in.channels;
  for (size_t item = 0; item < in.items; ++item, given += size, out += size) {
    for (size_t channel = 0; channel < channels; ++channel) {
      const double least = allowed[item * stride] || in.any_negative(item, channel) ? -HUGE_VAL : 0;
      for (size_t at = channel; at < size; at += channels) out[at] = std::max(given[at], least);
    }
  }
}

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
    floor_items(in, allowed.as<uint8_t>(), stride, size, given.as<double>(), out);
  };
}

const Register registered(
    {{"FloorV1",
      {{"values", kDouble}, {"lengths", kInt32}, {"forecasts", kDouble}, {"allow_negative", kBool}},
      floor_at_zero,
      {kDouble}}});

}  // namespace
}  // namespace seqserve::ort
