// Sums, running medians and shrunken means. NaN is a missing value.
//
// The order of each sum depends on the series alone, so no batch can change a bit.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "classical/quads.h"  // SEQSERVE_WIDE

namespace seqserve::calendar {

using Floats = std::vector<float>;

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

// Takes the logarithm of a number from 1e-30 to 1e30, or NaN, in steps that the compiler can
// vectorize. The error is 1e-7 of the result, also near 1.
inline float take_logarithm(double x) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  float fraction = x;
  int32_t bits;
  std::memcpy(&bits, &fraction, sizeof bits);
  const int32_t exponent = ((bits & INT32_MAX) - kRootOfHalf) >> 23;
  bits = ((bits - uint32_t(kRootOfHalf)) & 0x7fffff) + kRootOfHalf;
  std::memcpy(&fraction, &bits, sizeof bits);
  const float near = x - 1, rest = exponent ? fraction - 1 : near;
  const float s = rest / (2 + rest), t = s * s;
  return s * (2 + t * (2.f / 3 + t * (0.4f + t * (2.f / 7)))) + exponent * 0.69314718f + 0 * near;
}

// Eight weeks fill whole vectors, and keep each weekday in its lanes.
constexpr int kLanes = 56;

template <int Lanes = kLanes, class Visit>
inline void visit_steps(int count, Visit visit) {
  int start = 0;
  for (; start + Lanes <= count; start += Lanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < Lanes; ++lane) visit(start + lane, lane);
  }
  for (int lane = 0; start + lane < count; ++lane) visit(start + lane, lane);
}

template <class Term>
auto sum_steps(int count, Term term) {
  std::array<decltype(term(0)), 32> lanes{};
  visit_steps<32>(count, [&](int i, int lane) { lanes[lane] += term(i); });
  for (int half = 16; half; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// Sums `term(i)` for each `i % period`, and gives every lane its sum. The period is 7 or 1.
template <class Term>
auto sum_weekdays(int count, int period, Term term) {
  std::array<decltype(term(0)), kLanes> lanes{};
  if (period == 1) return lanes.fill(sum_steps(count, term)), lanes;
  visit_steps(count, [&](int i, int lane) { lanes[lane] += term(i); });
  for (int lane = kLanes - 1; lane >= 7; --lane) lanes[lane - 7] += lanes[lane];
  for (int lane = 7; lane < kLanes; ++lane) lanes[lane] = lanes[lane - 7];
  return lanes;
}

#ifdef __x86_64__
constexpr int kParts = 8;
#else
constexpr int kParts = 4;
#endif
using Parts = float __attribute__((vector_size(4 * kParts)));

// Takes the median of the `Width` steps around each. Several parts of the series go side by side,
// each with a sorted window from which one value leaves as another enters, without a branch.
template <int Width>
SEQSERVE_WIDE void take_running_median(const Floats& x, Floats& medians) {
  const int count = x.size(), part = (count + kParts - 1) / kParts;
  Floats padded(kParts * part + Width, kInfinity);
  for (int i = 0; i < count; ++i) padded[i + Width / 2] = x[i] == x[i] ? x[i] : kInfinity;
  const Parts none = Parts{} + kInfinity;
  Parts sorted[Width + 1], window[Width];
  for (int place = 0; place < Width; ++place) sorted[place + 1] = window[place] = none;
  sorted[0] = none;
  decltype(none < none) counts = {};
  medians.resize(kParts * part);
  for (int i = 0; i < part + Width - 1; ++i) {
    Parts enters = {};
    for (int lane = 0; lane < kParts; ++lane) enters[lane] = padded[lane * part + i];
    const Parts leaves = window[i % Width];
    window[i % Width] = enters;
    counts += (leaves < none) - (enters < none);  // true is -1
    Parts below = -none;
#pragma GCC unroll 32
    for (int place = 0; place < Width; ++place) {
      const Parts kept = sorted[place] < leaves ? sorted[place] : sorted[place + 1];
      const Parts least = kept < enters ? kept : enters;
      sorted[place] = below > least ? below : least;
      below = kept;
    }
    if (i < Width - 1) continue;
    for (int lane = 0; lane < kParts; ++lane) {
      const unsigned seen = counts[lane];
      float& median = medians[lane * part + i - (Width - 1)];
      if (seen == Width) {
        median = sorted[Width / 2][lane];
      } else {
        median = seen ? (sorted[(seen - 1) / 2][lane] + sorted[seen / 2][lane]) / 2 : kMissing;
      }
    }
  }
  medians.resize(count);
}

// A group's count, sum and sum of squares, which one instruction adds or subtracts.
using Moments = float __attribute__((vector_size(16)));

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
  static constexpr float kRightShare = 0.2f;  // of the corrections
  static constexpr float kDeviations = 3;     // by which they must beat chance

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
  float noise_, saved_ = 0, moved_ = 0, chance_ = 0;
};

}  // namespace seqserve::calendar
