// Sums, running medians and shrunken means. NaN is a missing value.
//
// The order of each sum depends on the series alone, so no batch can change a bit.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

namespace seqserve::calendar {

using Floats = std::vector<float>;
using Four = float __attribute__((vector_size(16)));

constexpr float kMissing = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
T or_zero(T x) {
  return x == x ? x : 0;
}

template <class T>
T count_seen(T x) {
  return x == x ? 1 : 0;
}

// Loops go over four weeks at a time, which fill whole vectors and keep each weekday in its lanes.
constexpr int kLanes = 28;

template <class Visit>
inline void visit_steps(int count, Visit visit) {
  int start = 0;
  for (; start + kLanes <= count; start += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) visit(start + lane, lane);
  }
  for (int lane = 0; start + lane < count; ++lane) visit(start + lane, lane);
}

// Sums `term(i)` for each `i % period`, and gives every lane its sum. The period is 7 or 1.
template <class Term>
auto sum_weekdays(int count, int period, Term term) {
  std::array<decltype(term(0)), kLanes> lanes{};
  visit_steps(count, [&](int i, int lane) { lanes[lane] += term(i); });
  for (int lane = kLanes - 1; lane >= period; --lane) lanes[lane - period] += lanes[lane];
  for (int lane = period; lane < kLanes; ++lane) lanes[lane] = lanes[lane - period];
  return lanes;
}

template <class Term>
auto sum_steps(int count, Term term) {
  return sum_weekdays(count, 1, term)[0];
}

// Takes the median of the `Width` steps around each. Four parts of the series go side by side, each
// with a sorted window from which one value leaves as another enters, without a branch.
template <int Width>
void take_running_median(const Floats& x, Floats& medians) {
  const int count = x.size(), part = (count + 3) / 4;
  Floats padded(4 * part + 2 * Width, kInfinity);
  float* const entering = &padded[Width];
  for (int i = 0; i < count; ++i) entering[i + Width / 2] = x[i] == x[i] ? x[i] : kInfinity;
  const auto gather = [&](int i) {
    return Four{entering[i], entering[i + part], entering[i + 2 * part], entering[i + 3 * part]};
  };
  const Four none = Four{} + kInfinity;
  Four sorted[Width + 1];
  std::fill_n(sorted, Width + 1, none);
  decltype(none < none) counts = {};
  medians.resize(4 * part);
  for (int i = 0; i < part + Width - 1; ++i) {
    const Four enters = gather(i), leaves = i < Width ? none : gather(i - Width);
    counts += (leaves < none) - (enters < none);  // true is -1
    Four below = -none;
#pragma GCC unroll 32
    for (int place = 0; place < Width; ++place) {
      const Four kept = sorted[place] < leaves ? sorted[place] : sorted[place + 1];
      const Four least = kept < enters ? kept : enters;
      sorted[place] = below > least ? below : least;
      below = kept;
    }
    if (i < Width - 1) continue;
    for (int lane = 0; lane < 4; ++lane) {
      const unsigned seen = counts[lane];
      medians[lane * part + i - (Width - 1)] =
          seen ? (sorted[(seen - 1) / 2][lane] + sorted[seen / 2][lane]) / 2 : kMissing;
    }
  }
  medians.resize(count);
}

// A group's count, sum and sum of squares, which one instruction adds or subtracts.
using Moments = Four;

inline Moments make_moments(float x) { return x == x ? Moments{1, x, x * x, 0} : Moments{}; }

// Whether a group's squared mean, times its count, passes the limit. Few do.
inline bool stands_out(Moments group, float limit) {
  return group[1] * group[1] > limit * group[0];
}

// Gives a group's mean: whole if it is clear, and 0 if noise or one value may explain it.
inline float shrink_mean(Moments group, float limit) {
  if (!stands_out(group, limit) || group[0] < 1) return 0;
  const float mean = group[1] / group[0], energy = group[1] * mean;
  const float doubt = std::max(limit, 2 * (group[2] - energy) / std::max(group[0] - 1, 1.f));
  const float share = doubt / std::max(energy, doubt);
  return mean * (1 - share * share);
}

// Scores effects on values that they were not learned from.
class Trial {
 public:
  explicit Trial(float noise) : noise_(noise) {}

  void add(float actual, float effect) {
    if (effect == 0 || actual != actual) return;
    const float size = std::abs(effect), capped = std::min(size, noise_);
    saved_ += std::abs(actual) - std::abs(actual - effect);
    moved_ += size;
    chance_ += capped * capped;
  }

  // Gives the absolute error that the effects save, or 0 if that is too little.
  float measure_gain() const {
    return saved_ > std::max(kRightShare * moved_, kDeviations * std::sqrt(chance_)) ? saved_ : 0;
  }

 private:
  static constexpr float kRightShare = 0.2f;  // of the corrections
  static constexpr float kDeviations = 3;     // by which they must beat chance

  float noise_, saved_ = 0, moved_ = 0, chance_ = 0;
};

}  // namespace seqserve::calendar
