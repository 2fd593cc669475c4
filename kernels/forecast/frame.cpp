#include "forecast/frame.h"

namespace seqserve::forecast {
namespace {

constexpr size_t kTaskFloats = size_t{1} << 15;
constexpr double kTurn = 6.283185307179586, kLargestRatio = 1e150;

// Several times as quick as std::asinh, and as exact as matters: its error is absolute.
double inverse_sinh(double x) {
  const double size = std::min(std::abs(x), kLargestRatio);
  return std::copysign(std::log(size + std::sqrt(size * size + 1)), x);
}

// The sines, then the cosines, of each step's place in each cycle. An undated step keeps its zeros.
void write_calendar(const Frame& frame, const double* days, Steps out) {
  for (size_t h = 0; h < frame.horizon; ++h) {
    for (size_t cycle = 0; cycle < frame.cycles && !std::isnan(days[h]); ++cycle) {
      const double turns = days[h] / frame.cycle_days[cycle];
      const float angle = float(kTurn * (turns - std::floor(turns)));
      out[h][cycle] = std::sin(angle), out[h][frame.cycles + cycle] = std::cos(angle);
    }
  }
}

// Writes [tracks][context + horizon]. The horizon of a past track is left as it is.
void encode_tracks(const Frame& frame, const FrameInputs& in, size_t item, double* out) {
  const size_t steps = frame.context + frame.horizon;
  for (size_t track = 0; track < frame.past_tracks + frame.known_tracks; ++track, out += steps) {
    const auto column = size_t(frame.tracks[track].column);
    const size_t ahead = track < frame.past_tracks ? 0 : frame.horizon;
    in.covariates.newest(item, column, frame.context, out);
    for (size_t h = 0; h < ahead; ++h) {
      const double* step = in.future + (item * frame.horizon + h) * frame.known_columns;
      out[frame.context + h] = step[column - frame.past_columns];
    }
    frame.tracks[track].encode(out, frame.context + ahead);
  }
}

// Working memory for one item after another.
class Framer {
 public:
  Framer(const Frame& frame, const FrameInputs& in, const FrameOutputs& out)
      : frame_(frame),
        in_(in),
        out_(out),
        steps_(frame.context + frame.horizon),
        values_(frame.context),
        tracks_((frame.past_tracks + frame.known_tracks) * steps_),
        window_(frame.context, frame.horizon, frame.classical),
        regressions_(frame.known_tracks, frame.context, frame.horizon, frame.classical) {}

  void write(size_t item) {
    const size_t season = in_.seasons ? size_t(in_.seasons[item]) : frame_.season;
    const size_t first = item * in_.values.columns;
    write_shared(item, first, season);
    for (size_t channel = 1; channel < in_.values.columns; ++channel) {
      std::copy(side(first), side(first + 1), side(first + channel));
      std::copy(ahead(first), ahead(first + 1), ahead(first + channel));
    }
    for (size_t channel = 0; channel < in_.values.columns; ++channel) {
      in_.values.newest(item, channel, frame_.context, values_.data());
      for (size_t t = 0; in_.log_unit && t < frame_.context; ++t) {
        values_[t] = inverse_sinh(values_[t] / *in_.log_unit);
      }
      window_.read(values_.data(), season);
      write_row(first + channel);
    }
  }

 private:
  float* side(size_t row) const {
    return out_.side + row * frame_.context * frame_.side_features();
  }
  float* ahead(size_t row) const {
    return out_.ahead + row * frame_.horizon * frame_.ahead_features();
  }

  // Most of a table's series end on the same day, so the sines of the item before often serve.
  void write_dates(size_t item, size_t row) {
    const Frame& f = frame_;
    const double* days = in_.days + item * in_.days_stride;
    const Steps out = {ahead(row) + f.guides(), f.ahead_features()};
    if (!dated_.first || std::memcmp(days, days - in_.days_stride, f.horizon * sizeof(double))) {
      write_calendar(f, days, dated_ = out);
      return;
    }
    for (size_t feature = 0; feature < 2 * f.cycles; ++feature) {
      for (size_t h = 0; h < f.horizon; ++h) out[h][feature] = dated_[h][feature];
    }
  }

  // What is the same for every channel of an item.
  void write_shared(size_t item, size_t row, size_t season) {
    const Frame& f = frame_;
    std::fill(ahead(row), ahead(row + 1), 0.f);
    if (f.cycles) write_dates(item, row);
    if (!f.side_features()) return;
    encode_tracks(f, in_, item, tracks_.data());
    const double* known = tracks_.data() + f.past_tracks * steps_;
    write_features(tracks_.data(), f.past_tracks, steps_, f.context, 0, side(row),
                   f.side_features(), nullptr, 0);
    write_features(known, f.known_tracks, steps_, f.context, f.horizon,
                   side(row) + kTrackFeatures * f.past_tracks, f.side_features(),
                   ahead(row) + f.guides() + 2 * f.cycles, f.ahead_features());
    regressions_.read(known, season);
  }

  void write_row(size_t row) {
    const size_t features = frame_.ahead_features();
    window_.write_history(out_.history + row * frame_.context * kHistoryFeatures);
    window_.write_guides({ahead(row), features});
    window_.write_base(out_.base + row * frame_.horizon);
    out_.unit[row] = window_.unit(), out_.widening[row] = window_.widening();
    if (!frame_.known_tracks) return;
    window_.write_target(values_.data());
    regressions_.write(values_.data(), ahead(row) + features - frame_.regressions(), features);
  }

  const Frame& frame_;
  const FrameInputs& in_;
  const FrameOutputs& out_;
  const size_t steps_;
  const ScratchArray<double> values_, tracks_;
  SeasonalWindow window_;
  Regressions regressions_;
  Steps dated_ = {};  // the calendar that was last computed
};

}  // namespace

void Frame::run(const Machine& machine, const FrameInputs& in, const FrameOutputs& out) const {
  if (!in.values.columns) return;
  const size_t row = context * (kHistoryFeatures + side_features()) + horizon * ahead_features();
  const size_t task = kTaskFloats / (row * in.values.columns) + 1;
  machine.each_piece(in.values.items, task, [&](size_t first, size_t count) {
    Framer framer(*this, in, out);
    for (size_t item = first; item < first + count; ++item) framer.write(item);
  });
}

}  // namespace seqserve::forecast
