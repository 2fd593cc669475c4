// Working memory that each thread reuses, so that overlapping runs share nothing.
#pragma once

#include <cstddef>

#include "primitives.h"

namespace seqserve {

constexpr size_t round_up(size_t count, size_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
constexpr size_t row_bytes(size_t bytes) { return (round_up(bytes, kLine) / kLine | 1) * kLine; }

// Uninitialised bytes, aligned to a cache line. Free them on the thread that took them.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class Item>
  Item* as() const {
    return static_cast<Item*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

template <class Item>
class ScratchArray {
 public:
  explicit ScratchArray(size_t count) : memory_(count * sizeof(Item)) {}
  Item* data() const { return memory_.as<Item>(); }
  Item& operator[](size_t i) const { return data()[i]; }

 private:
  Scratch memory_;
};

class ScratchRows {
 public:
  ScratchRows(size_t rows, size_t width)
      : stride_(row_bytes(width * sizeof(float)) / sizeof(float)), memory_(rows * stride_) {}
  Rows rows() const { return {memory_.data(), stride_}; }

 private:
  size_t stride_;
  ScratchArray<float> memory_;
};

}  // namespace seqserve
