// The shape of a padded batch, and the rows of it that are real.
#pragma once

#include <algorithm>

#include "blocks/scratch.h"

namespace seqserve {

struct Batch {
  size_t items = 0, tokens = 0;
  const int32_t* lengths = nullptr;   // [items], each from 0 to tokens. Null: no padding
  const uint8_t* key_mask = nullptr;  // [items][tokens]. Optional

  size_t length(size_t item) const { return lengths ? size_t(lengths[item]) : tokens; }

  size_t real_tokens() const {
    size_t count = 0;
    for (size_t item = 0; item < items; ++item) count += length(item);
    return count;
  }

  // y is [items][tokens][width].
  void clear_padding(float* y, size_t width) const {
    for (size_t item = 0; lengths && item < items; ++item) {
      std::fill(y + (item * tokens + length(item)) * width, y + (item + 1) * tokens * width, 0.f);
    }
  }
};

// The real tokens of all items as one list of rows.
class RealRows {
 public:
  explicit RealRows(const Batch& batch)
      : count(batch.real_tokens()), index_(count < batch.items * batch.tokens ? count : 0) {
    size_t* next = index_.data();
    for (size_t item = 0; index_.data() && item < batch.items; ++item) {
      for (size_t t = 0; t < batch.length(item); ++t) *next++ = item * batch.tokens + t;
    }
  }

  // Where a row lies in the padded batch.
  size_t operator[](size_t row) const { return index_.data() ? index_[row] : row; }

  template <class Float>
  RowsOf<Float> of(Float* tensor, size_t width) const {
    return {tensor, width, index_.data()};
  }

  const size_t count;

 private:
  const ScratchArray<size_t> index_;
};

}  // namespace seqserve
