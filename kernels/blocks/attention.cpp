#include "blocks/attention.h"

#include <numeric>
#include <vector>

#include "blocks/mixer.h"
#include "blocks/positions.h"

namespace seqserve {
namespace {

constexpr size_t kWindowPiece = 256;  // queries of a windowed sequence that are projected together
constexpr size_t kLongKeys = 1024;    // beyond this, one sequence is work for every thread

// Queries and the keys that they may see. Position p of it is row `row + p * step` of a tensor.
struct Sequence {
  size_t x_row, key_row, y_row, step;
  size_t key_first, key_end;
  size_t query_first, query_end;
  const int32_t* picks = nullptr;  // the positions of the queries, if they are not their numbers

  size_t keys() const { return key_end - key_first; }
  size_t queries() const { return query_end - query_first; }
};

// Neighbouring sequences whose rows go through the projections together.
struct Group {
  const Sequence *first, *last;
  size_t keys, queries;
  bool lone_tokens;  // each attends to itself alone, so its value is the answer

  const Sequence* begin() const { return first; }
  const Sequence* end() const { return last; }
};

// One call of an attention block.
class BlockRun {
 public:
  BlockRun(const AttentionBlock& block, const AttentionInputs& inputs, float* y)
      : block_(block),
        inputs_(inputs),
        y_(y),
        width_(block.query.inputs),
        inner_(block.query.outputs),
        self_(!inputs.memory && !inputs.queries),
        blocking_(block.query.bytes() + block.key.bytes() + block.value.bytes() +
                  block.out.bytes()) {
    if (block.rotary_base) {
      const size_t positions = std::max(inputs.tokens, inputs.keys.tokens);
      turns_ = rotary_turns(block.scoring.head_width, block.rotary_base, positions);
    }
  }

  void run(const Machine& machine, std::vector<Sequence>& sequences) const {
    std::stable_partition(sequences.begin(), sequences.end(),
                          [&](const Sequence& each) { return lone_token(each); });
    std::vector<Group> groups = form_groups(sequences);
    // Small groups run side by side, each in one core's cache. The threads share any other.
    const size_t small = groups.size() < 4 ? 2 * blocking_.rows : kLongKeys;
    const auto shared = std::partition(groups.begin(), groups.end(), [&](const Group& group) {
      return !blocking_.wide && std::max(group.keys, group.queries) <= small;
    });
    machine.each(size_t(shared - groups.begin()),
                 [&](size_t i) { run_group(machine.alone(), groups[i]); });
    for (auto group = shared; group != groups.end(); ++group) run_group(machine, *group);
  }

 private:
  bool lone_token(const Sequence& each) const { return self_ && each.keys() == 1; }

  std::vector<Group> form_groups(const std::vector<Sequence>& sequences) const {
    // Wide weights are worth a tall block of queries, even where each has many keys.
    const size_t most_queries = blocking_.rows * 3 / 2;
    const size_t most_keys = blocking_.wide ? kLongKeys : most_queries;
    std::vector<Group> groups;
    for (const Sequence& each : sequences) {
      if (groups.empty() || groups.back().lone_tokens != lone_token(each) ||
          groups.back().keys + each.keys() > most_keys ||
          groups.back().queries + each.queries() > most_queries) {
        groups.push_back({&each, &each, 0, 0, lone_token(each)});
      }
      Group& group = groups.back();
      ++group.last, group.keys += each.keys(), group.queries += each.queries();
    }
    return groups;
  }

  // Where the keys and the queries of a group lie, in the order of its sequences.
  struct Places {
    ScratchArray<size_t> rows;
    ScratchArray<int32_t> positions;
    size_t *key_rows, *x_rows, *y_rows, *q_rows;
    int32_t *key_positions, *query_positions;

    Places(const Group& group, bool self)
        : rows(group.keys + 3 * group.queries),
          positions(group.keys + group.queries),
          key_rows(rows.data()),
          x_rows(key_rows + group.keys),
          y_rows(x_rows + group.queries),
          q_rows(y_rows + group.queries),
          key_positions(positions.data()),
          query_positions(key_positions + group.keys) {
      size_t key = 0, query = 0;
      for (const Sequence& each : group) {
        // In self-attention every key has a row of q, though a window's margins do not use theirs.
        size_t q_row = self ? key + each.query_first - each.key_first : query;
        for (size_t i = each.query_first; i < each.query_end; ++i, ++query) {
          const size_t position = each.picks ? size_t(each.picks[i]) : i;
          x_rows[query] = each.x_row + position * each.step;
          y_rows[query] = each.y_row + i * each.step;
          q_rows[query] = q_row++, query_positions[query] = int32_t(position);
        }
        for (size_t position = each.key_first; position < each.key_end; ++position, ++key) {
          key_rows[key] = each.key_row + position * each.step;
          key_positions[key] = int32_t(position);
        }
      }
    }
  };

  void run_group(const Machine& machine, const Group& group) const {
    const Places places(group, self_);
    const ScratchRows q(self_ ? group.keys : group.queries, inner_);
    const ScratchRows k(group.keys, inner_), v(group.keys, inner_);
    const ConstRows x = {inputs_.x, width_, places.x_rows};
    const ConstRows source = {inputs_.memory ? inputs_.memory : inputs_.x, width_, places.key_rows};
    const Norm* norm = block_.residual.before();

    blocking_.each(machine, group.keys, [&](const Machine& inner, size_t first, size_t count) {
      Projector rows(inner, source.from(first), count, width_, inputs_.memory ? nullptr : norm);
      rows.apply(block_.value, (group.lone_tokens ? q : v).rows().from(first));
      if (group.lone_tokens) return;
      const int32_t* positions = places.key_positions + first;
      project_rotated(inner, rows, block_.key, positions, k.rows().from(first), count);
      if (self_) project_rotated(inner, rows, block_.query, positions, q.rows().from(first), count);
    });
    blocking_.each(machine, self_ ? 0 : group.queries,
                   [&](const Machine& inner, size_t first, size_t count) {
                     Projector rows(inner, x.from(first), count, width_, norm);
                     project_rotated(inner, rows, block_.query, places.query_positions + first,
                                     q.rows().from(first), count);
                   });

    if (!group.lone_tokens) mix(machine, group, places, q.rows(), k.rows(), v.rows());

    const bool margins = self_ && group.keys != group.queries;
    const ConstRows mixed = {q.rows().base, q.rows().stride, margins ? places.q_rows : nullptr};
    const Rows y = {y_, width_, places.y_rows};
    blocking_.each(machine, group.queries, [&](const Machine& inner, size_t first, size_t count) {
      Projector(inner, mixed.from(first), count, inner_)
          .apply(block_.out, y.from(first), x.from(first));
      block_.residual.after(inner, y.from(first), count);
    });
  }

  void project_rotated(const Machine& machine, Projector& rows, const Matrix& matrix,
                       const int32_t* positions, Rows out, size_t count) const {
    rows.apply(matrix, out);
    if (!turns_) return;
    machine.each_piece(count, kStrip, [&](size_t first, size_t size) {
      machine.isa.rotate(block_.scoring, turns_->data(), positions + first, out.from(first), size);
    });
  }

  // Replaces each query with its mix of values.
  void mix(const Machine& machine, const Group& group, const Places& places, Rows q, Rows k,
           Rows v) const {
    const ScratchArray<AttentionTile> sequences(size_t(group.last - group.first));
    const uint8_t* mask = inputs_.keys.key_mask;
    size_t key = 0, query = 0, count = 0;
    for (const Sequence& each : group) {
      float* queries = q[places.q_rows[query]];
      sequences[count++] = {queries,
                            queries,
                            k[key],
                            v[key],
                            q.stride,
                            places.query_positions + query,
                            each.queries(),
                            int32_t(each.key_first),
                            int32_t(each.key_end),
                            mask ? mask + each.key_row : nullptr,
                            each.step};
      key += each.keys(), query += each.queries();
    }
    mix_values(machine, block_.scoring, sequences.data(), count);
  }

  const AttentionBlock& block_;
  const AttentionInputs& inputs_;
  float* const y_;
  const size_t width_, inner_;
  const bool self_;  // the queries are the keys
  const Blocking blocking_;
  std::shared_ptr<const std::vector<float>> turns_;
};

}  // namespace

void AttentionBlock::run(const Machine& machine, const AttentionInputs& inputs, float* y) const {
  const Batch& keys = inputs.keys;
  const bool self = !inputs.memory && !inputs.queries;
  if (self) keys.clear_padding(y, out.outputs);
  // A window without global tokens is cut into pieces with margins, so memory stays constant.
  const bool cut = self && scoring.reach >= 0 && !scoring.global_tokens;
  const size_t reach = cut ? size_t(scoring.reach) : 0;
  const size_t slots = inputs.queries ? inputs.picks : inputs.tokens;

  std::vector<Sequence> sequences;
  for (size_t item = 0; item < keys.items; ++item) {
    const size_t length = keys.length(item), count = self ? length : slots;
    const size_t piece = cut ? std::max(kWindowPiece, 16 * reach) : count;
    for (size_t first = 0; first < count; first += piece) {
      const size_t end = std::min(count, first + piece);
      sequences.push_back({item * inputs.tokens, item * keys.tokens, item * slots, 1,
                           first - std::min(first, reach),
                           cut ? std::min(length, end + reach) : length, first, end,
                           inputs.queries ? inputs.queries + item * slots : nullptr});
    }
  }
  BlockRun(*this, inputs, y).run(machine, sequences);
}

void AttentionBlock::run_across(const Machine& machine, const Batch& batch, const int32_t* groups,
                                const float* x, float* y) const {
  batch.clear_padding(y, out.outputs);
  std::vector<Sequence> sequences;
  for (size_t first = 0, end = 0; first < batch.items; first = end) {
    size_t length = 0;
    for (; end < batch.items && groups[end] == groups[first]; ++end) {
      length = std::max(length, batch.length(end));
    }
    for (size_t row = first * batch.tokens; row < first * batch.tokens + length; ++row) {
      sequences.push_back({row, row, row, batch.tokens, 0, end - first, 0, end - first});
    }
  }
  const AttentionInputs inputs = {x, batch.tokens, batch};
  BlockRun(*this, inputs, y).run(machine, sequences);
}

void run_attention(const Scoring& scoring, const Machine& machine, const Batch& keys,
                   size_t queries, const float* q, const float* k, const float* v, float* y) {
  const size_t inner = scoring.heads * scoring.head_width;
  std::vector<int32_t> positions(queries);
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<AttentionTile> sequences;
  for (size_t item = 0; item < keys.items; ++item) {
    const size_t query = item * queries * inner, key = item * keys.tokens;
    sequences.push_back({q + query, y + query, k + key * inner, v + key * inner, inner,
                         positions.data(), queries, 0, int32_t(keys.length(item)),
                         keys.key_mask ? keys.key_mask + key : nullptr, 1});
  }
  mix_values(machine, scoring, sequences.data(), sequences.size());
}

}  // namespace seqserve
