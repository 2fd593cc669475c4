#include "blocks/mixer.h"

namespace seqserve {
namespace {

constexpr size_t kThreadedWork = size_t{1} << 19;  // scores times features
constexpr size_t kFewestInt8 =
    12;  // with fewer keys or queries, quantizing costs more than it saves
constexpr size_t kCachedKeys = 256;  // with more, tiles go head by head to keep them in the cache

size_t key_count(const AttentionTile& sequence) {
  return size_t(sequence.key_end - sequence.key_first);
}

// Whether it does depends on the sequence alone, never on its batch.
bool uses_int8(const Scoring& scoring, const AttentionTile& sequence) {
  return scoring.int8 && std::min(sequence.queries, key_count(sequence)) >= kFewestInt8;
}

// The scores of a sequence, counting the spare lanes.
size_t score_count(const Scoring& scoring, const AttentionTile& sequence) {
  const size_t seen = scoring.reach < 0 ? SIZE_MAX : 2 * size_t(scoring.reach) + 16;
  return round_up(sequence.queries, 16) * std::min(key_count(sequence), seen);
}

void run_tiles(const Machine& machine, const Scoring& scoring, const AttentionTile& whole) {
  const Primitives& isa = machine.isa;
  const bool narrow_window = scoring.reach >= 0 && size_t(scoring.reach) < isa.query_tile;
  const size_t size = whole.int8_keys ? isa.int8_tile
                      : narrow_window ? isa.window_tile
                                      : isa.query_tile;
  const size_t tiles = (whole.queries + size - 1) / size;
  const bool by_head =
      (key_count(whole) > kCachedKeys && !narrow_window) || (machine.parallel_for && tiles < 32);
  const size_t heads = by_head ? 1 : scoring.heads;
  machine.each(tiles * (scoring.heads / heads), [&](size_t task) {
    const size_t first = task % tiles * size;
    AttentionTile tile = whole;
    tile.q += first * tile.stride, tile.out += first * tile.stride, tile.positions += first;
    tile.queries = std::min(size, whole.queries - first);
    const ScratchArray<float> scratch(attention_scratch(scoring.head_width));
    (whole.int8_keys ? isa.attend_int8 : isa.attend)(scoring, tile, task / tiles, heads,
                                                     scratch.data());
  });
}

void run_sequence(const Machine& machine, const Scoring& scoring, AttentionTile sequence) {
  if (!uses_int8(scoring, sequence)) return run_tiles(machine, scoring, sequence);
  size_t count = key_count(sequence);
  const ScratchArray<size_t> visible(sequence.key_mask ? count : 0);
  if (sequence.key_mask) {
    count = 0;
    for (size_t key = 0; key < key_count(sequence); ++key) {
      if (sequence.key_mask[key * sequence.mask_stride]) visible[count++] = key;
    }
    if (!count) return run_tiles(machine, scoring, sequence);
  }
  const size_t inner = scoring.heads * scoring.head_width;
  const size_t stride = round_up(inner + kQuad, kLine), bytes = round_up(count, kQuad) * stride;
  const ScratchArray<uint8_t> levels(2 * bytes);
  const ScratchArray<float> terms(3 * stride);
  const Int8Keys keys = {count,     stride,         &levels[0],        &levels[bytes],
                         &terms[0], &terms[stride], &terms[2 * stride]};
  machine.isa.quantize_keys({sequence.k, sequence.stride, visible.data()},
                            {sequence.v, sequence.stride, visible.data()}, inner, keys);
  sequence.int8_keys = &keys;
  run_tiles(machine, scoring, sequence);
}

}  // namespace

void mix_values(const Machine& machine, const Scoring& scoring, const AttentionTile* sequences,
                size_t count) {
  size_t scores = 0, most = 0;
  for (size_t i = 0; i < count; ++i) {
    const size_t own = score_count(scoring, sequences[i]);
    scores += own, most = std::max(most, own);
  }
  // The threads take whole sequences, unless one of them is much of the work.
  const Machine team =
      machine.alone_unless(scores * scoring.heads * scoring.head_width >= kThreadedWork);
  const bool share_each = most * 8 > scores;
  team.alone_unless(!share_each).each(count, [&](size_t i) {
    run_sequence(team.alone_unless(share_each), scoring, sequences[i]);
  });
}

}  // namespace seqserve
