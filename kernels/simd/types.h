// Vector types of SEQSERVE_LANES floats, and what needs no intrinsic to be fast.
#pragma once

#include <cstring>
#include <utility>

#include "primitives.h"

#define SEQSERVE_INLINE inline __attribute__((always_inline))
#define SEQSERVE_FLAT __attribute__((noinline, flatten))  // one function, with no calls in it
#define SEQSERVE_UNROLL _Pragma("GCC unroll 32")

// Everything here has internal linkage: code built for one instruction set must never be
// linked in place of its namesake from another.
namespace seqserve {
namespace {

constexpr size_t kLanes = SEQSERVE_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
SEQSERVE_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

SEQSERVE_INLINE void store(float* to, Floats x) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

SEQSERVE_INLINE Floats splat(float x) { return x - Floats{}; }
SEQSERVE_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
SEQSERVE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Makes the compiler finish a value here. Left alone, it reorders a tile's integer sums until
// they no longer fit in registers.
template <class Vector>
SEQSERVE_INLINE void settle(Vector& value) {
  Vector copy = value;  // naming an array's element itself would keep that array in memory
#if defined(SEQSERVE_EMULATED)
#elif defined(__x86_64__)
  asm volatile("" : "+v"(copy));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(copy));
#endif
  value = copy;
}

// An exposed array is really written before each `keep_in_memory`, and read again after it.
SEQSERVE_INLINE void expose(void* array) { asm volatile("" : : "r"(array) : "memory"); }
SEQSERVE_INLINE void keep_in_memory() { asm volatile("" : : : "memory"); }

SEQSERVE_INLINE Words splat_quad(const uint8_t* from) { return load<uint32_t>(from) + Words{}; }

// Into the second-level cache. The address need not be valid.
SEQSERVE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Lane i of the result is lane pick(i) of a, followed by b.
template <int (*pick)(int), size_t... lane>
SEQSERVE_INLINE Floats shuffle(Floats a, Floats b, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, pick(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{pick(lane)...});
#endif
}

template <int (*pick)(int)>
SEQSERVE_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<pick>(a, b, std::make_index_sequence<kLanes>{});
}

// Within each group of four lanes: a0 a2 b0 b2, or a1 a3 b1 b3.
template <int odd>
constexpr int alternate_lanes(int i) {
  return i / 4 * 4 + i % 2 * 2 + odd + (i % 4 / 2) * int(kLanes);
}

// The even, or the odd, groups of four lanes.
template <int odd>
constexpr int alternate_groups(int i) {
  return (i / 4 * 2 + odd) * 4 + i % 4;
}

// Lane i of the result combines all the lanes of rows[i], in one order for every i.
template <size_t count = kLanes, class Combine>
SEQSERVE_INLINE Floats fold(const Floats* rows, Combine combine) {
  if constexpr (count == 1) {
    return rows[0];
  } else {
    const Floats a = fold<count / 2>(rows, combine), b = fold<count / 2>(rows + count / 2, combine);
    if constexpr (count <= 4) {
      return combine(shuffle<alternate_lanes<0>>(a, b), shuffle<alternate_lanes<1>>(a, b));
    } else {
      return combine(shuffle<alternate_groups<0>>(a, b), shuffle<alternate_groups<1>>(a, b));
    }
  }
}

// Transposes the 4 x 4 block in each group of four lanes.
SEQSERVE_INLINE void transpose_groups(Floats (&x)[4]) {
  constexpr auto even = alternate_lanes<0>, odd = alternate_lanes<1>;
  const Floats a = shuffle<even>(x[0], x[1]), b = shuffle<odd>(x[0], x[1]);
  const Floats c = shuffle<even>(x[2], x[3]), d = shuffle<odd>(x[2], x[3]);
  x[0] = shuffle<even>(a, c);
  x[1] = shuffle<even>(b, d);
  x[2] = shuffle<odd>(a, c);
  x[3] = shuffle<odd>(b, d);
}

}  // namespace
}  // namespace seqserve
