// Four float64 numbers at a time. Nothing is fused or reordered, so every lane and every
// instruction set gives the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "blocks/scratch.h"

// Builds a function, with all that it calls, for AVX2 too; the loader picks one. No `Quad` may be
// passed to or from it, since the two builds would use different registers.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SEQSERVE_WIDE __attribute__((target_clones("avx2", "default"), flatten))
#else
#define SEQSERVE_WIDE
#endif

namespace seqserve::classical {

typedef double Quad __attribute__((vector_size(32)));
typedef uint64_t Bits __attribute__((vector_size(32)));
typedef decltype(Quad{} < Quad{}) Mask;

constexpr Quad kZeros = {}, kOnes = {1, 1, 1, 1}, kPlaces = {0, 1, 2, 3};

inline Quad splat(double x) { return Quad{x, x, x, x}; }
inline Quad places_from(size_t first) { return kPlaces + double(ptrdiff_t(first)); }

inline Quad load(const double* from) {
  typedef double Unaligned __attribute__((vector_size(32), aligned(8)));
  return *reinterpret_cast<const Unaligned*>(from);
}

inline void store(double* to, Quad x) {
  typedef double Unaligned __attribute__((vector_size(32), aligned(8)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

// Up to four of the `count` numbers that lie `stride` apart. `rest` fills any other lanes.
template <class Number>
Quad gather(const Number* from, ptrdiff_t stride, size_t count, double rest = 0) {
  if (count >= 4 && stride == 1) return Quad{from[0], from[1], from[2], from[3]};
  if (count >= 4) return Quad{from[0], from[stride], from[2 * stride], from[3 * stride]};
  return Quad{from[0], count > 1 ? from[stride] : rest, count > 2 ? from[2 * stride] : rest, rest};
}

inline void scatter(double* to, size_t stride, size_t count, Quad x) {
  if (count >= 4 && stride == 1) return store(to, x);
  to[0] = x[0];
  if (count > 1) to[stride] = x[1];
  if (count > 2) to[2 * stride] = x[2];
  if (count > 3) to[3 * stride] = x[3];
}

inline Quad where(Mask chosen, Quad x) { return Quad(chosen & Mask(x)); }  // and 0 elsewhere
inline Quad abs(Quad x) { return Quad(Mask(x) & INT64_MAX); }
inline Quad with_sign(Quad size, Quad x) { return Quad(Mask(size) | (Mask(x) & INT64_MIN)); }
inline bool any(Mask x) { return x[0] | x[1] | x[2] | x[3]; }
inline Quad min(Quad a, Quad b) { return b < a ? b : a; }
inline Quad max(Quad a, Quad b) { return a < b ? b : a; }
inline Quad clamp(Quad x, double low, double high) { return min(max(x, splat(low)), splat(high)); }

inline Quad sqrt(Quad x) {
  return Quad{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}

// a / b, or 0 where there is nothing to divide by.
inline double ratio(double a, double b) { return b > 0 ? a / b : 0; }
inline Quad ratio(Quad a, Quad b) { return where(b > 0, a / b); }

inline double total(Quad x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline double least(Quad x) { return std::min(std::min(x[0], x[2]), std::min(x[1], x[3])); }

// Picks four of the lanes of a, followed by b.
template <int... lanes>
Quad shuffle(Quad a, Quad b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, lanes...);
#else
  return __builtin_shuffle(a, b, Mask{lanes...});
#endif
}

// The total of each.
inline Quad totals(Quad a, Quad b, Quad c, Quad d) {
  const Quad ab = shuffle<0, 4, 2, 6>(a, b) + shuffle<1, 5, 3, 7>(a, b);
  const Quad cd = shuffle<0, 4, 2, 6>(c, d) + shuffle<1, 5, 3, 7>(c, d);
  return shuffle<0, 1, 6, 7>(ab, cd) + shuffle<2, 3, 4, 5>(ab, cd);
}

// The running sums of x, after those in `before`.
inline Quad add_up(Quad x, Quad before) {
  x += shuffle<0, 4, 2, 6>(kZeros, x);
  x += shuffle<0, 1, 4, 5>(kZeros, shuffle<1, 1, 3, 3>(x, x));
  return x + shuffle<3, 3, 3, 3>(before, before);
}

// exp(x) and exp(-x), for an x of size up to 708.
struct Exponentials {
  Quad rising, falling;

  explicit Exponentials(const Quad& x) {
    constexpr double kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
    constexpr double kLogHigh = 0x1.62e42feep-1, kLogLow = 0x1.a39ef35793c76p-33;  // log(2)
    const Quad shifted = x * M_LOG2E + kRounder, whole = shifted - kRounder;
    const Quad rest = x - whole * kLogHigh - whole * kLogLow, square = rest * rest;
    Quad even = {}, odd = {};
    double term = 1 / 6227020800.0;  // 1 / 13!
#pragma GCC unroll 7
    for (int power = 13; power > 0; power -= 2) {
      odd = odd * square + term, term *= power;
      even = even * square + (power > 1 ? term : 1), term *= power - 1;
    }
    rising = (even + odd * rest) * Quad((1023 + Bits(shifted)) << 52);
    falling = (even - odd * rest) * Quad((1023 - Bits(shifted)) << 52);
  }
};

// Of finite numbers from 1 up, to 12 digits.
inline Quad log(Quad x) {
  const Bits exponent = (Bits(x * M_SQRT2) >> 52) - 1023;
  const Quad near_one = Quad(Bits(x) - (exponent << 52)), s = (near_one - 1) / (near_one + 1);
  Quad sum = {};
#pragma GCC unroll 7
  for (int power = 13; power > 0; power -= 2) sum = sum * (s * s) + 2.0 / power;
  return (Quad(exponent | Bits(splat(0x1p52))) - 0x1p52) * M_LN2 + s * sum;
}

inline Quad sinh(Quad x) {
  const Exponentials powers(x);
  return abs(x) > 708 ? x * HUGE_VAL : (powers.rising - powers.falling) / 2;
}

inline Quad asinh(Quad x) { return with_sign(log(abs(x) + sqrt(x * x + 1)), x); }  // up to 1e150

// Working memory for `count` arrays of up to `size` numbers. Each has room for two more quads.
class Arrays {
 public:
  Arrays(size_t count, size_t size) : stride_(round_up(size, 4) + 8), memory_(count * stride_) {}
  double* operator[](size_t which) const { return memory_.data() + which * stride_; }

 private:
  const size_t stride_;
  const ScratchArray<double> memory_;
};

}  // namespace seqserve::classical
