#include "forecast/bands.h"

namespace seqserve::forecast {
namespace {

constexpr size_t kTaskValues = size_t{1} << 15;
constexpr float kLogDistance = 12;

}  // namespace

void Bands::run(const Machine& machine, const Scaled& in, double* quantiles) const {
  const size_t plane = horizon * in.targets, task = kTaskValues / (levels * plane + 1) + 1;
  machine.each_piece(in.items, task, [&](size_t first, size_t count) {
    const ScratchArray<double> medians(3 * plane);
    double *below = &medians[plane], *above = below + plane;
    for (size_t item = first; item < first + count; ++item) {
      for (size_t target = 0; target < in.targets; ++target) {
        const size_t row = item * in.targets + target;
        const double unit = in.unit[row], band_unit = unit * in.widening[row];
        for (size_t h = 0, at = target; h < horizon; ++h, at += in.targets) {
          const float* step = in.forecast + (row * horizon + h) * 3;
          medians[at] = in.base[row * horizon + h] + unit * step[0];
          below[at] = std::exp(limited(step[1], kLogDistance)) * stretch[h] * band_unit;
          above[at] = std::exp(limited(step[2], kLogDistance)) * stretch[h] * band_unit;
        }
      }
      for (size_t level = 0; level < levels; ++level) {
        const double factor = factors[level], *distance = factor < 0 ? below : above;
        double* __restrict out = quantiles + (item * levels + level) * plane;
        for (size_t at = 0; at < plane; ++at) out[at] = medians[at] + factor * distance[at];
        for (size_t at = 0; log_unit && at < plane; ++at) {
          const double power = std::exp(out[at]);
          out[at] = *log_unit * (power - 1 / power) / 2;
        }
      }
    }
  });
}

}  // namespace seqserve::forecast
