// Softmax attention with one query in each vector lane.
//
// Keys and values are read where they lie, one float at a time into all lanes, so any head
// width fills the vectors and the softmax needs no sum across lanes. Keys come in blocks with a
// running maximum, so memory does not grow with their number. Blocks start at fixed positions
// and a hidden key adds exactly zero, so a query's bits do not depend on the other lanes.
#pragma once

#include "tiles/curves.h"
#include "tiles/lanes.h"

namespace seqserve {
namespace {

static_assert(kQueryVectors * kLanes <= kMostQueries && kLanes <= kBiasMargin);

template <size_t vectors>
class TileAttention {
 public:
  TileAttention(const Scoring& scoring, const AttentionTile& tile, float* scratch)
      : scoring_(scoring),
        tile_(tile),
        width_(scoring.head_width),
        q_(reinterpret_cast<Row*>(scratch)),
        mixed_(q_ + width_),
        scores_(mixed_ + width_),
        lanes_(tile, width_, reinterpret_cast<float*>(scores_ + kKeyBlock + kMostAtOnce)) {
    place_queries();
  }

  void run(size_t head) {
    const size_t column = head * width_;
    const float scale = scoring_.scale * kLog2E;  // so that the softmax is in base 2
    for (size_t v = 0; v < vectors; ++v) {
      lanes_.read(column, v, [=, q = q_](size_t d, Floats x) { q[d][v] = x * scale; });
    }
    Row high, total;
    for (size_t v = 0; v < vectors; ++v) high[v] = splat(-1e30f), total[v] = Floats{};
    bool fresh = true;
    for (int32_t next = skip_gap(tile_.key_first); next < end_;) {
      next = list_keys(next);
      if (!keys_) continue;
      Row top, fade;
      score(tile_.k + column, tile_.v + column, top);
      if (scoring_.distance_keys) score_distances(column, scale);
      if (adjusted_) adjust(head, top);
      scoring_.fast ? weigh<true>(top, high, total, fade) : weigh<false>(top, high, total, fade);
      mix<kFeaturesAtOnce>(tile_.v + column, 0, fade, fresh);
      fresh = false;
    }
    if (fresh) std::memset(mixed_, 0, width_ * sizeof(Row));
    for (size_t v = 0; v < vectors; ++v) {
      const Floats share = 1 / max(splat(1e-30f), total[v]);  // no visible key gives zeros
      lanes_.write(column, v, [=, mixed = mixed_](size_t d) { return mixed[d][v] * share; });
    }
  }

 private:
  using Row = Floats[vectors];
  static constexpr size_t kQueries = vectors * kLanes, kMostAtOnce = 8;
  static constexpr size_t kKeysAtOnce = lesser(kMostAtOnce, kAccumulators / vectors);
  static constexpr size_t kFeaturesAtOnce = kKeysAtOnce == 8 ? 8 : 4;

  // Finds the keys that the queries can see.
  void place_queries() {
    const size_t count = tile_.queries;
    int32_t lowest = tile_.positions[0], highest = lowest;
    limited_ = scoring_.causal || scoring_.reach >= 0;
    start_ = tile_.key_first, end_ = tile_.key_end;
    adjusted_ = limited_ || scoring_.bias || scoring_.distance_keys;
    if (!adjusted_) return;

    for (size_t i = 0; i < kQueries; ++i) {
      const int32_t position = positions_[i] = tile_.positions[lesser(i, count - 1)];
      lowest = lesser(lowest, position), highest = greater(highest, position);
      if (i < count && position != positions_[0] + int32_t(i)) consecutive_ = false;
    }
    if (scoring_.reach >= 0 && lowest >= scoring_.global_tokens) {
      start_ = lowest - scoring_.reach;
      end_ = lesser(end_, highest + scoring_.reach + 1);
    }
    if (scoring_.causal) end_ = lesser(end_, highest + 1);
  }

  // The keys between the global tokens and the window are never touched.
  int32_t skip_gap(int32_t key) const {
    return key >= scoring_.global_tokens && key < start_ ? start_ : key;
  }

  // Lists the unmasked keys from `key` to the end of its block, and returns the next one.
  int32_t list_keys(int32_t key) {
    const int32_t stop = lesser(end_, (key / kKeyBlock + 1) * kKeyBlock);
    const int32_t run_end = key < start_ ? lesser(stop, scoring_.global_tokens) : stop;
    if (key == listed_from_) return listed_until_;  // one block serves every head
    listed_from_ = key;
    size_t count = 0;
    const auto list = [&](int32_t end) {
      const uint8_t* mask = tile_.key_mask;
      size_t offset = size_t(key - tile_.key_first) * tile_.stride;
      for (; key < end; ++key, offset += tile_.stride) {
        listed_[count] = key, offsets_[count] = offset;
        count += !mask || mask[size_t(key) * tile_.mask_stride];
      }
    };
    list(run_end);
    key = skip_gap(key);
    list(stop);
    for (size_t i = 0; count && i < kKeysAtOnce; ++i) offsets_[count + i] = offsets_[count - 1];
    keys_ = count;
    return listed_until_ = key;
  }

  // scores_[key] = k[key] . q_, and `top` is their maximum.
  __attribute__((noinline)) void score(const float* k, const float* values, Row& top) {
    const size_t width = width_, count = keys_, ahead = kKeyBlock * tile_.stride * sizeof(float);
    Row best;
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) best[v] = splat(-kInfinity);
    for (size_t first = 0; first < count; first += kKeysAtOnce) {
      const float* keys[kKeysAtOnce];
      SEQSERVE_UNROLL
      for (size_t i = 0; i < kKeysAtOnce; ++i) {
        keys[i] = k + offsets_[first + i];
        __builtin_prefetch(values + offsets_[first + i]);
        prefetch(uintptr_t(keys[i]) + ahead);
      }
      Row sums[kKeysAtOnce] = {};
      size_t d = 0;
      do {
        SEQSERVE_UNROLL
        for (size_t i = 0; i < kKeysAtOnce; ++i) {
          SEQSERVE_UNROLL
          for (size_t v = 0; v < vectors; ++v) {
            sums[i][v] = fma(splat(keys[i][d]), q_[d][v], sums[i][v]);
          }
        }
      } while (++d < width);
      Row* scores = scores_ + first;
      SEQSERVE_UNROLL
      for (size_t i = 0; i < kKeysAtOnce; ++i) {
        SEQSERVE_UNROLL
        for (size_t v = 0; v < vectors; ++v) {
          scores[i][v] = sums[i][v];
          best[v] = max(best[v], sums[i][v]);
        }
      }
    }
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) top[v] = best[v];
  }

  // scores_[key] += q . distance_keys[query - key] + k[key] . distance_queries[query - key].
  // The queries and the keys are consecutive, so each vector reads neighbouring distances.
  __attribute__((noinline)) void score_distances(size_t column, float scale) {
    const size_t width = width_, side = scoring_.distance_side, stride = 2 * side + 1;
    for (size_t first = 0; first < keys_; first += kKeysAtOnce) {
      const ptrdiff_t start = ptrdiff_t(column * stride + side) + positions_[0] - listed_[first];
      const float* far_keys = scoring_.distance_keys + start;
      const float* far_queries = scoring_.distance_queries + start;
      const float* keys[kKeysAtOnce];
      SEQSERVE_UNROLL
      for (size_t i = 0; i < kKeysAtOnce; ++i) keys[i] = tile_.k + column + offsets_[first + i];
      Row sums[kKeysAtOnce] = {};
      for (size_t d = 0; d < width; ++d, far_keys += stride, far_queries += stride) {
        SEQSERVE_UNROLL
        for (size_t i = 0; i < kKeysAtOnce; ++i) {
          const Floats key = splat(keys[i][d]) * scale;
          SEQSERVE_UNROLL
          for (size_t v = 0; v < vectors; ++v) {
            const ptrdiff_t distance = ptrdiff_t(v * kLanes) - ptrdiff_t(i);
            sums[i][v] = fma(q_[d][v], load(far_keys + distance), sums[i][v]);
            sums[i][v] = fma(key, load(far_queries + distance), sums[i][v]);
          }
        }
      }
      SEQSERVE_UNROLL
      for (size_t i = 0; i < kKeysAtOnce; ++i) {
        SEQSERVE_UNROLL
        for (size_t v = 0; v < vectors; ++v) scores_[first + i][v] += sums[i][v];
      }
    }
  }

  Floats relative_bias(const float* centre, size_t v, int32_t key) const {
    const int32_t reach = scoring_.bias_reach;
    const int32_t* positions = positions_ + v * kLanes;
    if (consecutive_) {
      return load(centre + greater(lesser(positions[0] - key, reach), -reach - int32_t(kLanes)));
    }
    Floats bias = {};
    for (size_t i = 0; i < kLanes; ++i) {
      bias[i] = centre[greater(lesser(positions[i] - key, reach), -reach)];
    }
    return bias;
  }

  // Adds the relative bias, and hides the keys that only some of the queries may see.
  void adjust(size_t head, Row& top) {
    const size_t side = size_t(scoring_.bias_reach) + kBiasMargin;
    const float* centre = scoring_.bias ? scoring_.bias + head * (2 * side + 1) + side : nullptr;
    const int32_t reach = scoring_.reach, global = scoring_.global_tokens;
    for (size_t v = 0; v < vectors; ++v) {
      const Ints at = load<Ints>(positions_ + v * kLanes), none = {}, all = none + INT32_MAX;
      const Ints latest = scoring_.causal ? at : all;
      const Ints from = reach < 0 ? none : at < global ? none : at - reach;
      const Ints to = reach < 0 || scoring_.causal ? latest : at < global ? all : at + reach;
      Floats best = splat(-kInfinity);
      for (size_t i = 0, count = keys_; i < count; ++i) {
        const int32_t key = listed_[i];
        Floats score = scores_[i][v];
        if (centre) score += relative_bias(centre, v, key);
        if (limited_ && key < global) {
          score = key <= latest ? score : splat(-kInfinity);
        } else if (limited_) {
          score = Words(key - from) <= Words(to - from) ? score : splat(-kInfinity);
        }
        scores_[i][v] = score;
        best = max(best, score);
      }
      top[v] = best;
    }
  }

  // Turns scores into weights. `fade` rescales what was mixed under the previous maximum.
  template <bool fast>
  void weigh(const Row& top, Row& high, Row& total, Row& fade) {
    Row peak, sum;
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) {
      peak[v] = max(high[v], top[v]);
      fade[v] = exp2<fast>(high[v] - peak[v]);
      sum[v] = total[v] * fade[v];
    }
    for (Row *row = scores_, *end = row + keys_; row < end; ++row) {
      SEQSERVE_UNROLL
      for (size_t v = 0; v < vectors; ++v) sum[v] += (*row)[v] = exp2<fast>((*row)[v] - peak[v]);
    }
    SEQSERVE_UNROLL
    for (size_t v = 0; v < vectors; ++v) high[v] = peak[v], total[v] = sum[v];
  }

  // mixed_[d] = mixed_[d] * fade + the weighted values, for the features from d on.
  template <size_t features>
  __attribute__((noinline)) void mix(const float* values, size_t d, const Row& fade, bool fresh) {
    const size_t count = keys_;
    for (; d + features <= width_; d += features) {
      Row sums[features], *mixed = mixed_ + d;
      SEQSERVE_UNROLL
      for (size_t i = 0; i < features; ++i) {
        SEQSERVE_UNROLL
        for (size_t v = 0; v < vectors; ++v) sums[i][v] = fresh ? Floats{} : mixed[i][v] * fade[v];
      }
      size_t key = 0;
      do {
        const float* value = values + d + offsets_[key];
        SEQSERVE_UNROLL
        for (size_t i = 0; i < features; ++i) {
          SEQSERVE_UNROLL
          for (size_t v = 0; v < vectors; ++v) {
            sums[i][v] = fma(splat(value[i]), scores_[key][v], sums[i][v]);
          }
        }
      } while (++key < count);
      SEQSERVE_UNROLL
      for (size_t i = 0; i < features; ++i) {
        SEQSERVE_UNROLL
        for (size_t v = 0; v < vectors; ++v) mixed[i][v] = sums[i][v];
      }
    }
    if constexpr (features > 1) {
      if (d < width_) mix<(features > 4 ? 4 : 1)>(values, d, fade, fresh);
    }
  }

  const Scoring scoring_;
  const AttentionTile tile_;
  const size_t width_;
  Row *const q_, *const mixed_, *const scores_;  // [head width], the same, [keys of a block]
  const QueryLanes<vectors> lanes_;
  int32_t positions_[kQueries];
  bool limited_, adjusted_, consecutive_ = true;
  int32_t start_, end_;  // beyond the global tokens, the keys that some query sees

  // The current block.
  int32_t listed_from_ = -1, listed_until_ = 0;
  size_t keys_ = 0;
  int32_t listed_[kKeyBlock];
  size_t offsets_[kKeyBlock + kMostAtOnce];  // into k and v; the last repeats to fill a tile
};

}  // namespace
}  // namespace seqserve
