#include "forecast/bands.h"

namespace seqserve::forecast {
namespace {

constexpr size_t kTaskValues = size_t{1} << 15;
constexpr double kLogDistance = 12;

SEQSERVE_WIDE void write_row(const Bands& bands, const Scaled& in, size_t row, double* quantiles) {
  using namespace classical;
  const size_t horizon = bands.horizon, targets = in.targets;
  double* out = quantiles + row / targets * bands.levels * horizon * targets + row % targets;
  for (size_t h = 0; h < horizon; h += 4) {
    const size_t at = row * horizon + h, count = horizon - h;
    const auto output = [&](size_t which) {
      return gather(in.forecast + 3 * at + which, 3, count);
    };
    const Quad median = gather(in.base + at, 1, count) + in.unit[row] * output(0);
    const Quad unit = gather(bands.stretch + h, 1, count) * (in.unit[row] * in.widening[row]);
    const Quad below = Exponentials(clamp(output(1), -kLogDistance, kLogDistance)).rising * unit;
    const Quad above = Exponentials(clamp(output(2), -kLogDistance, kLogDistance)).rising * unit;
    for (size_t level = 0; level < bands.levels; ++level) {
      const double factor = bands.factors[level];
      const Quad value = median + factor * (factor < 0 ? below : above);
      scatter(out + (level * horizon + h) * targets, targets, count,
              bands.log_unit ? *bands.log_unit * sinh(value) : value);
    }
  }
}

}  // namespace

void Bands::run(const Machine& machine, const Scaled& in, double* quantiles) const {
  const size_t task = kTaskValues / (levels * horizon + 1) + 1;
  machine.each_piece(in.items * in.targets, task, [&](size_t first, size_t count) {
    for (size_t row = first; row < first + count; ++row) write_row(*this, in, row, quantiles);
  });
}

}  // namespace seqserve::forecast
