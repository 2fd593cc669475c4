// The arithmetic that is compiled once per instruction set, and the data it works on.
//
// Every primitive gives a row the same bits whichever rows come with it, so callers may cut
// work into any pieces and run them on any thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace seqserve {

using std::size_t;

constexpr size_t kLine = 64;         // bytes in a cache line
constexpr size_t kPanel = 16;        // output channels stored side by side: one line a quad
constexpr size_t kColumns = 32;      // output channels are padded to a multiple of this
constexpr size_t kQuad = 4;          // input channels that one 32-bit lane multiplies at once
constexpr size_t kBurst = 4;         // INT8 input channels are padded to this many quads
constexpr size_t kBiasMargin = 16;   // floats repeated at each end of a row of relative biases
constexpr size_t kMostQueries = 64;  // the largest tile of queries on any instruction set
constexpr size_t kMostRows = 192;    // of one product
constexpr int32_t kKeyBlock = 64;    // keys whose scores are held at once
constexpr float kLog2E = 1.44269504f;

// Rows of floats: evenly spaced, or picked by an index, which is how padding is skipped.
template <class Float>
struct RowsOf {
  Float* base = nullptr;
  size_t stride = 0;
  const size_t* index = nullptr;

  Float* operator[](size_t row) const { return base + (index ? index[row] : row) * stride; }
  RowsOf from(size_t row) const {
    if (index) return {base, stride, index + row};
    return {base ? base + row * stride : nullptr, stride};
  }
  operator RowsOf<const float>() const { return {base, stride, index}; }
};
using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu };

struct Norm {
  const float* gain;
  const float* shift;
  size_t width;
  float epsilon;
  bool rms;
  bool bare;  // every gain is 1, and every shift 0
};

// A linear layer, packed by model_export/graph/weights.py:
//   fp32 [panels][inputs][16]    INT8 [panels][quads][16][4]
// Without VNNI, bytes are multiplied in pairs into 16-bit lanes. The weights are scaled so that
// `burst` quads in a row can be added there without overflow, whatever the activations.
struct Matrix {
  const void* weights;
  const float* scale;      // [padded outputs]
  const float* total;      // [padded outputs] the sum of a channel's INT8 weights
  const float* bias;       // [padded outputs]
  const float* smoothing;  // [inputs] or null; multiplies the input before it is quantized
  size_t inputs, outputs;
  size_t depth;  // lines a panel: inputs in fp32, quads in INT8
  size_t burst;  // 1 or kBurst; 0 in fp32

  bool quantized() const { return burst != 0; }
  size_t bytes() const { return depth * outputs * kQuad; }
};

// Four neighbouring levels of a row, not all zero.
struct UsedQuad {
  uint32_t offset;  // of their weights in a panel, in bytes
  uint32_t levels;
};

// The left side of a product: floats, or bytes that stand for (level - zero) * step.
struct Operand {
  const void* data;
  size_t stride;  // bytes
  const float* step;
  const float* zero;
  const size_t* index = nullptr;  // of the rows, if they are floats. Optional
  // Optional, for sparse rows: the quads in use, row after row, and where each row's end.
  const UsedQuad* quads = nullptr;
  const size_t* quad_ends = nullptr;
};

struct Levels {
  uint8_t* data;
  size_t stride;  // at least the width rounded up to a line
  float* step;
  float* zero;

  Levels from(size_t row) const { return {data + row * stride, stride, step + row, zero + row}; }
};

// out[rows, first:last] = input x matrix + bias + residual. `first` is a multiple of kColumns.
struct Product {
  Operand input;
  size_t rows;  // at most kMostRows
  const Matrix* matrix;
  size_t first, last;
  Rows out;
  ConstRows residual;  // optional
};

// What is the same for all the attention of one layer.
struct Scoring {
  size_t heads = 0, head_width = 0;
  float scale = 1;
  bool fast = false;  // a cheaper exponential, for INT8
  bool int8 = false;  // dense self-attention may multiply in bytes
  bool causal = false;
  int32_t reach = -1;  // keys seen on each side; negative is dense
  int32_t global_tokens = 0;
  // [heads][2 * (bias_reach + kBiasMargin) + 1] times log2(e), by query - key. Optional.
  const float* bias = nullptr;
  int32_t bias_reach = 0;
  // DeBERTa's key and query for each distance. Optional. Each is [heads * head_width][2 * side + 1]
  // by query - key, and `side` passes the farthest distance by kBiasMargin or more.
  const float *distance_keys = nullptr, *distance_queries = nullptr;
  size_t distance_side = 0;
};

// The visible keys and values of one sequence, in bytes. The last repeats to fill its quad.
struct Int8Keys {
  size_t count;                       // at least 1
  size_t stride;                      // at least the width plus a quad, rounded up to a line
  uint8_t* k;                         // [keys][stride]
  uint8_t* v;                         // [key quads][stride][4]
  float *k_step, *v_step, *v_centre;  // [stride]
};

// Up to `Primitives::query_tile` queries of one sequence, against its keys.
struct AttentionTile {
  const float* q;
  float* out;  // may be q
  const float* k;
  const float* v;
  size_t stride;             // of all four
  const int32_t* positions;  // [queries]
  size_t queries;
  int32_t key_first, key_end;  // k and v start at position key_first
  const uint8_t* key_mask;     // by position * mask_stride. Optional.
  size_t mask_stride;
  const Int8Keys* int8_keys = nullptr;  // for `attend_int8`, in place of the other keys
};

constexpr size_t kFiringTile = 192;     // the most steps that a filter bank holds at once
constexpr size_t kFiringOverhang = 64;  // steps past the end that it reads and ignores
constexpr size_t kFinestRamp = 64;      // the most levels that a threshold's ramp has in INT16
constexpr size_t kSquad = 4;            // filters whose terms are stored side by side

// One weight of a filter. An input is a tap on a channel.
struct FilterTerm {
  uint32_t input;
  float weight;
};

// The filters of one dilation. Arrays have room for `stride` of them, a multiple of kPanel.
struct FilterBank {
  size_t filters, inputs, levels, stride;
  const FilterTerm* terms;  // for each squad [one or more][kSquad], filled up with zeros
  const size_t* starts;     // of each squad's terms, and then their end
  const float* bias;
  const float* thresholds;      // [levels][stride]
  const uint32_t *feet, *tops;  // the same in INT16: the ends of each ramp, in both halves
  float ramp;
};

// One series in a filter bank. At step t, input i is values[offsets[i] + t].
struct FiredSeries {
  const float* values;
  const size_t* offsets;
  size_t length;
  float *unfolded, *sums;  // aligned scratch: [inputs][kFiringTile], [levels][kPanel][kPanel]
  float* totals;           // more scratch, of zeros: [levels][stride]
  float* rates;            // [levels][filters]
};

// Window i is values[i, i + taps). Each array may be read for kSearchSlack floats past its end.
constexpr size_t kSearchSlack = 48;
struct WindowSearch {
  const float *values, *means, *variances, *scalings;
  size_t count, taps;  // 8 or 16 taps
  const float* query;  // centred, and times -2 and the weight of each tap
  float mean;          // the query's
};

// The least mean square difference, as the windows are and once centred, each less the query's
// variance; and the least product with the query, times the window's scaling. Only 8 taps
// give `raw`, and only 16 give `scaled`.
struct Nearest {
  float raw, centred, scaled;
};

constexpr size_t attention_scratch(size_t head_width) {
  return (2 * head_width + 80) * kMostQueries + head_width;  // floats
}

struct Primitives {
  const char* name;
  size_t query_tile, window_tile, int8_tile;  // the best numbers of queries to attend at once
  float sparse_share;  // of the quads in use, below which `multiply` should be given their list

  void (*normalize)(const Norm&, ConstRows in, Rows out, size_t rows);
  // In place. `added` is optional, and comes after the activation.
  void (*activate)(Activation, bool fast, Rows, ConstRows added, size_t rows, size_t width);
  void (*quantize)(ConstRows in, const float* smoothing, Levels out, size_t rows, size_t width);
  // The same after an activation, which may overwrite the rows, and after a bare norm.
  void (*quantize_activated)(Activation, Rows, const float* smoothing, Levels out, size_t rows,
                             size_t width);
  void (*quantize_normalized)(const Norm&, ConstRows in, Levels out, size_t rows);
  void (*multiply)(const Product&);
  // `turns` is [positions][head_width]: the cosines, then the sines.
  void (*rotate)(const Scoring&, const float* turns, const int32_t* positions, Rows, size_t rows);
  void (*attend)(const Scoring&, const AttentionTile&, size_t head, size_t heads, float* scratch);
  void (*quantize_keys)(ConstRows k, ConstRows v, size_t width, const Int8Keys&);
  decltype(attend) attend_int8;
  // `in` is [rows][width]. Each run of `span` rows gives a row of `out`: mean, maximum, or both.
  void (*pool)(const float* in, size_t rows, size_t span, size_t width, bool mean, bool max,
               float* out);
  // The mean of clamp(response - threshold, 0, 1) over the steps.
  void (*count_firing)(const FilterBank&, const FiredSeries&);
  // The mean of clamp(round(response) - threshold, 0, ramp) / ramp.
  decltype(count_firing) count_firing_int16;
  Nearest (*find_nearest)(const WindowSearch&);
  // Multiply-adds on registers alone, to measure the core's limit. Returns how many it did.
  double (*peak)(bool quantized, size_t rounds);
};

}  // namespace seqserve
