// Walks along a row of any width in vectors.
#pragma once

namespace seqserve {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };
constexpr auto kMin = [](Floats a, Floats b) { return min(a, b); };
constexpr auto kMax = [](Floats a, Floats b) { return max(a, b); };

template <class Number>
constexpr Number lesser(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
constexpr Number greater(Number a, Number b) {
  return a < b ? b : a;
}

#ifndef SEQSERVE_DOT
SEQSERVE_INLINE Words dot(Words sum, Words levels, Words weights) {
  return sum + widen(pair_products(levels, weights));
}
#endif

template <size_t columns, class Visit, size_t... cell>
SEQSERVE_INLINE void each_cell(Visit visit, std::index_sequence<cell...>) {
  (visit(cell / columns, cell % columns), ...);
}

// Calls visit(row, column) on each register of a tile. A loop would be unrolled too late for the
// compiler to turn a large tile's arrays into registers.
template <size_t rows, size_t columns, class Visit>
SEQSERVE_INLINE void each_cell(Visit visit) {
  each_cell<columns>(visit, std::make_index_sequence<rows * columns>{});
}

// Calls visit(r, rows[r]).
template <class Float, class Visit>
SEQSERVE_INLINE void each_row(RowsOf<Float> rows, size_t count, Visit visit) {
  if (rows.index) {
    for (size_t r = 0; r < count; ++r) visit(r, rows.base + rows.index[r] * rows.stride);
  } else {
    for (size_t r = 0; r < count; ++r) visit(r, rows.base + r * rows.stride);
  }
}

// The same columns of any row: a whole vector, or what is left at the end.
struct Whole {
  size_t at;
  Floats read(const float* row, float = 0) const { return load(row + at); }
  void write(float* row, Floats x) const { store(row + at, x); }
};

struct Rest {
  size_t at, count;
  Floats read(const float* row, float fill = 0) const { return load_some(row + at, count, fill); }
  void write(float* row, Floats x) const { store_some(row + at, x, count); }
};

template <class Visit>
SEQSERVE_INLINE void each_vector(size_t width, Visit visit) {
  size_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    SEQSERVE_UNROLL
    for (size_t i = 0; i < 4; ++i) visit(Whole{at + i * kLanes});
  }
  for (; at + kLanes <= width; at += kLanes) visit(Whole{at});
  if (at < width) visit(Rest{at, width - at});
}

// Calls visit(a, b, c, d) on four vectors at a time. The last of them may be short or empty.
template <class Visit>
SEQSERVE_INLINE void each_four(size_t width, Visit visit) {
  size_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    visit(Whole{at}, Whole{at + kLanes}, Whole{at + 2 * kLanes}, Whole{at + 3 * kLanes});
  }
  const auto rest = [=](size_t i) {
    const size_t start = lesser(at + i * kLanes, width);
    return Rest{start, lesser(kLanes, width - start)};
  };
  if (__builtin_expect(at < width, false)) visit(rest(0), rest(1), rest(2), rest(3));
}

template <class Combine>
SEQSERVE_INLINE Floats combine_four(const Floats (&x)[4], Combine combine) {
  return combine(combine(x[0], x[1]), combine(x[2], x[3]));
}

}  // namespace
}  // namespace seqserve
