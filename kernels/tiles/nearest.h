// The nearest of many windows to one, with a window in each lane. No multiply and add are fused
// and a minimum has no order, so every instruction set gives the same bits.
#pragma once

namespace seqserve {
namespace {

template <size_t taps>
SEQSERVE_FLAT Nearest find_nearest_of(const WindowSearch& search) {
  Floats query[taps], lanes;
  for (size_t k = 0; k < taps; ++k) query[k] = splat(search.query[k]);
  for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  const Floats mean = splat(search.mean), far = splat(3e38f);
  Floats raw = far, centred = far, scaled = far;
  const auto sum_eight = [&](const Floats* weights, size_t at) {
    const float* values = search.values + at;
    Floats even = weights[0] * load(values), odd = weights[1] * load(values + 1);
    SEQSERVE_UNROLL
    for (size_t k = 2; k < 8; k += 2) {
      even += weights[k] * load(values + k);
      odd += weights[k + 1] * load(values + k + 1);
    }
    return even + odd;
  };
  Floats older = sum_eight(query, 0);
  const auto compare = [&](size_t at, auto keep) {
    // With eight lanes, these windows' newer taps and the next ones' older share their loads.
    const Floats product = taps == 8 ? older : older + sum_eight(query + taps - 8, at + 8);
    older = sum_eight(query, at + kLanes);
    const Floats gap = load(search.means + at) - mean;
    const Floats distance = load(search.variances + at) + product;
    if (taps == 8) raw = min(raw, keep(distance + gap * gap));
    centred = min(centred, keep(distance));
    if (taps > 8) scaled = min(scaled, keep(product * load(search.scalings + at)));
  };
  size_t at = 0;
  for (; at + kLanes <= search.count; at += kLanes) compare(at, [](Floats x) { return x; });
  compare(at, [&](Floats x) { return lanes < float(search.count - at) ? x : far; });
  Nearest found = {raw[0], centred[0], scaled[0]};
  for (size_t lane = 1; lane < kLanes; ++lane) {
    found = {lesser(found.raw, raw[lane]), lesser(found.centred, centred[lane]),
             lesser(found.scaled, scaled[lane])};
  }
  return found;
}

Nearest find_nearest(const WindowSearch& search) {
  return search.taps == 8 ? find_nearest_of<8>(search) : find_nearest_of<16>(search);
}

}  // namespace
}  // namespace seqserve
