// Median profiles, which a trained forecaster of long series reads after its other guides. The
// body is in model_export/graph/guides.py.
#include "forecast/window.h"
#include "ort/operators.h"

namespace seqserve::ort {
namespace {

using namespace forecast;

constexpr size_t kFeatures = 5;  // of each profile
constexpr size_t kShortCycles = 3, kMostCycles = 64, kLeastMemory = 8, kTaskSteps = 1024;
constexpr double kLargestRatio = 1e150;

// One channel's newest `steps` values, each `stride` after the one before.
struct History {
  const double* first;
  ptrdiff_t steps, stride;
  const double* log_unit;

  // Step -1 is the newest.
  double at(ptrdiff_t step) const {
    if (step < -steps) return kMissing;
    const double x = first[(steps + step) * stride];
    if (!log_unit || std::isnan(x)) return x;
    const double size = std::min(std::abs(x / *log_unit), kLargestRatio);
    return std::copysign(std::log(size + std::sqrt(size * size + 1)), x);
  }
};

// The values at one place in the cycle, in rising order.
class Phase {
 public:
  Phase(const History& history, ptrdiff_t newest, size_t period, size_t cycles) {
    for (size_t cycle = 0; cycle < cycles; ++cycle) {
      double x = history.at(newest - ptrdiff_t(cycle * period));
      if (std::isnan(x)) continue;
      // An insertion with no branch to mispredict.
      for (size_t i = 0; i < count_; ++i) {
        const double other = sorted_[i];
        sorted_[i] = std::min(other, x), x = std::max(other, x);
      }
      sorted_[count_++] = x;
    }
  }

  double median() const {
    return count_ ? (sorted_[(count_ - 1) / 2] + sorted_[count_ / 2]) / 2 : kMissing;
  }

  // The mean distance from the median.
  double spread() const {
    double total = 0;
    for (size_t i = 0; i < count_ / 2; ++i) total += sorted_[count_ - 1 - i] - sorted_[i];
    return total / double(std::max<size_t>(count_, 1));
  }

 private:
  double sorted_[kMostCycles];
  size_t count_ = 0;
};

// Where a row's features go: [horizon][stride], as distances from `base` in `unit`s.
struct Row {
  const double* base;
  double unit;
  size_t horizon, stride;

  float scale(double x) const {
    return unit > 0 && x == x ? float(limited(x / unit, double(kLimit))) : 0.f;
  }
};

void write_profile(const History& history, const Row& row, size_t season, size_t period,
                   size_t cycles, float* out) {
  const size_t memory = std::max(season, kLeastMemory);
  const double decay = double(memory) / double(memory + kLeastMemory);
  double newest = kMissing, recent = 0, weights = 0, total = 0, count = 0;
  for (ptrdiff_t step = -ptrdiff_t(memory); step < 0; ++step) {
    const double usual = Phase(history, step - ptrdiff_t(period), period, cycles).median();
    const double surprise = history.at(step) - usual;
    recent *= decay, weights *= decay;
    if (std::isnan(surprise)) continue;
    newest = surprise, recent += surprise, weights += 1, total += surprise, count += 1;
  }
  const float surprises[] = {row.scale(newest), row.scale(recent / weights),
                             row.scale(total / count)};
  for (size_t place = 0; place < std::min(period, row.horizon); ++place) {
    const Phase phase(history, ptrdiff_t(place) - ptrdiff_t(period), period, cycles);
    const float spread = row.scale(phase.spread());
    for (size_t h = place; h < row.horizon; h += period) {
      float* step = out + h * row.stride;
      step[0] = row.scale(phase.median() - row.base[h]), step[1] = spread;
      std::copy_n(surprises, 3, step + 2);
    }
  }
}

Kernel profiles(const Node& node) {
  const size_t context = node.count("context"), season = node.count("season");
  const size_t period = node.count("period"), cycles = node.count("cycles");
  if (cycles > kMostCycles) fail("cycles must be at most " + std::to_string(kMostCycles));
  return [=](const Call& call) {
    const Tensor values = call.input("values").expect({kFree, kFree, kFree});
    const Batch batch = call.batch(values.sizes[0], values.sizes[1]);
    const size_t targets = values.sizes[2], rows = batch.items * targets;
    const Tensor future = call.input("future").expect({rows, kFree, kFree});
    const size_t horizon = future.sizes[1], given = future.sizes[2], width = given + 2 * kFeatures;
    const double* base = call.input("base").expect({batch.items, targets, horizon}).as<double>();
    const double* unit = call.input("unit").expect({batch.items, targets}).as<double>();
    const double* log_unit = call.input("log_unit").expect({1}).as<double>();
    float* joined = call.output<float>(0, {rows, horizon, width});
    const auto write_rows = [&](size_t first, size_t count) {
      for (size_t r = first; r < first + count; ++r) {
        const size_t length = size_t(batch.lengths[r / targets]), steps = std::min(length, context);
        const size_t start = (r / targets * batch.tokens + length - steps) * targets + r % targets;
        const History history = {values.as<double>() + start, ptrdiff_t(steps), ptrdiff_t(targets),
                                 log_unit};
        const Row row = {base + r * horizon, unit[r], horizon, width};
        float* out = joined + r * horizon * width;
        for (size_t h = 0; h < horizon; ++h) {
          std::copy_n(future.as<float>() + (r * horizon + h) * given, given, out + h * width);
        }
        write_profile(history, row, season, period, cycles, out + given);
        write_profile(history, row, season, season, kShortCycles, out + given + kFeatures);
      }
    };
    call.machine.each_piece(rows, kTaskSteps / (horizon + season) + 1, write_rows);
  };
}

const Register registered({
    {"ForecastProfilesV1",
     {{"values", kDouble},
      {"lengths", kInt32},
      {"future", kFloat},
      {"base", kDouble},
      {"unit", kDouble},
      {"log_unit", kDouble, kOptional}},
     profiles},
});

}  // namespace
}  // namespace seqserve::ort
