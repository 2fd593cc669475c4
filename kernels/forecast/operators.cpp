// The operators around a trained forecaster. Their bodies are in
// model_export/graph/forecaster.py.
#include "ort/operators.h"

#include "forecast/bands.h"
#include "forecast/frame.h"

namespace seqserve::ort {
namespace {

using namespace forecast;

Padded read_values(const Call& call) {
  const Tensor values = call.input("values").expect({kFree, kFree, kFree});
  const Batch batch = call.batch(values.sizes[0], values.sizes[1]);
  return {values.as<double>(), batch.lengths, batch.items, batch.tokens, values.sizes[2]};
}

// An input may have one row that serves every item, as its default does.
size_t given_rows(const Tensor& tensor, size_t items) { return tensor.sizes[0] == 1 ? 1 : items; }

const int32_t* read_seasons(const Tensor& tensor, size_t rows) {
  const int32_t* seasons = tensor.expect({rows}).as<int32_t>();
  for (size_t row = 0; seasons && row < rows; ++row) {
    if (seasons[row] < 1) {
      fail(tensor.name + ("[" + std::to_string(row)) + "] is " + std::to_string(seasons[row]) +
           ", but must be at least 1");
    }
  }
  return seasons;
}

// Completes `frame` and `in` with the covariates and the calendar.
void read_covariates(const Call& call, Frame& frame, FrameInputs& in) {
  const size_t items = in.values.items, columns = frame.past_columns + frame.known_columns;
  const auto needed = [&](const char* name) {
    const Tensor tensor = call.input(name);
    if (!tensor.present) fail(name + std::string(" is missing"));
    return tensor;
  };
  if (const size_t tracks = frame.past_tracks + frame.known_tracks) {
    in.covariates = in.values, in.covariates.columns = columns;
    in.covariates.values =
        needed("covariates").expect({items, in.values.steps, columns}).as<double>();
    frame.tracks = needed("tracks").expect({tracks, sizeof(Track) / sizeof(double)}).as<Track>();
    for (size_t track = 0; track < tracks; ++track) {
      const double column = frame.tracks[track].column;
      const double first = track < frame.past_tracks ? 0 : double(frame.past_columns);
      if (!(column >= first && column < double(columns))) fail("tracks names a wrong column");
    }
  }
  if (frame.known_tracks) {
    in.future = needed("future").expect({items, frame.horizon, frame.known_columns}).as<double>();
  }
  if (const Tensor cycles = call.input("cycle_days").expect({kFree}); cycles.present) {
    const Tensor days = needed("days");
    const size_t rows = given_rows(days, items);
    frame.cycle_days = cycles.as<double>(), frame.cycles = cycles.sizes[0];
    in.days = days.expect({rows, frame.horizon}).as<double>();
    in.days_stride = rows == 1 ? 0 : frame.horizon;
  }
}

Kernel frame(const Node& node) {
  Frame settings = {};
  settings.context = node.count("context"), settings.horizon = node.count("horizon");
  settings.season = node.count("season");
  settings.past_columns = node.count("past_columns", 0);
  settings.known_columns = node.count("known_columns", 0);
  settings.past_tracks = node.count("past_tracks", 0);
  settings.known_tracks = node.count("known_tracks", 0);
  settings.classical = node.count("classical", 0);
  return [settings](const Call& call) {
    Frame frame = settings;
    FrameInputs in = {};
    in.values = read_values(call);
    const size_t items = in.values.items, targets = in.values.columns, rows = items * targets;
    in.seasons = read_seasons(call.input("seasons"), items);
    in.log_unit = call.input("log_unit").expect({1}).as<double>();
    read_covariates(call, frame, in);
    frame.run(call.machine, in,
              {call.output<float>(0, {rows, frame.context, kHistoryFeatures}),
               call.output<float>(1, {rows, frame.context, frame.side_features()}),
               call.output<float>(2, {rows, frame.horizon, frame.ahead_features()}),
               call.output<double>(3, {items, targets, frame.horizon}),
               call.output<double>(4, {items, targets}), call.output<double>(5, {items, targets})});
  };
}

Kernel channels(const Node&) {
  return [](const Call& call) {
    const Tensor unit = call.input("unit").expect({kFree, kFree});
    const size_t targets = unit.sizes[1], rows = unit.sizes[0] * targets;
    int32_t* places = call.output<int32_t>(0, {rows, 1});
    int32_t* items = call.output<int32_t>(1, {rows});
    for (size_t row = 0; row < rows; ++row) {
      places[row] = int32_t(row % targets), items[row] = int32_t(row / targets);
    }
  };
}

Kernel static_features(const Node&) {
  return [](const Call& call) {
    const Tensor unit = call.input("unit").expect({kFree, kFree});
    const Tensor columns = call.input("columns").expect({unit.sizes[0], kFree});
    const Tensor tracks = call.input("tracks").expect({kFree, sizeof(Track) / sizeof(double)});
    const size_t targets = unit.sizes[1], rows = unit.sizes[0] * targets;
    const size_t width = columns.sizes[1], count = tracks.sizes[0];
    float* out = call.output<float>(0, {rows, 1, count});
    for (size_t place = 0; place < count; ++place) {
      const Track& track = tracks.as<Track>()[place];
      if (!(track.column >= 0 && track.column < double(width))) fail("tracks names a wrong column");
      for (size_t row = 0; row < rows; ++row) {
        double value = columns.as<double>()[row / targets * width + size_t(track.column)];
        track.encode(&value, 1);
        out[row * count + place] = std::isnan(value) ? 0 : limited(float(value), kLimit / 2);
      }
    }
  };
}

Kernel bands(const Node&) {
  return [](const Call& call) {
    const Tensor base = call.input("base").expect({kFree, kFree, kFree});
    const size_t items = base.sizes[0], targets = base.sizes[1], horizon = base.sizes[2];
    const Tensor forecast = call.input("forecast").expect({items * targets, horizon, 3});
    const Tensor unit = call.input("unit").expect({items, targets});
    const Tensor widening = call.input("widening").expect({items, targets});
    const Tensor log_unit = call.input("log_unit").expect({1});
    const Tensor factors = call.input("factors").expect({kFree});
    const Tensor stretch = call.input("stretch").expect({horizon});
    const Bands bands = {factors.as<double>(), stretch.as<double>(), log_unit.as<double>(),
                         factors.sizes[0], horizon};
    bands.run(call.machine,
              {forecast.as<float>(), base.as<double>(), unit.as<double>(), widening.as<double>(),
               items, targets},
              call.output<double>(0, {items, bands.levels, horizon, targets}));
  };
}

const Register registered({
    {"ForecastFrameV1",
     {{"values", kDouble},
      {"lengths", kInt32},
      {"seasons", kInt32, kOptional},
      {"covariates", kDouble, kOptional},
      {"future", kDouble, kOptional},
      {"tracks", kDouble, kOptional},
      {"days", kDouble, kOptional},
      {"cycle_days", kDouble, kOptional},
      {"log_unit", kDouble, kOptional}},
     frame,
     {kFloat, kFloat, kFloat, kDouble, kDouble, kDouble}},
    {"ForecastChannelsV1", {{"unit", kDouble}}, channels, {kInt32, kInt32}},
    {"ForecastStaticV1",
     {{"columns", kDouble}, {"tracks", kDouble}, {"unit", kDouble}},
     static_features},
    {"ForecastBandsV1",
     {{"forecast", kFloat},
      {"base", kDouble},
      {"unit", kDouble},
      {"widening", kDouble},
      {"factors", kDouble},
      {"stretch", kDouble},
      {"log_unit", kDouble, kOptional}},
     bands,
     {kDouble}},
});

}  // namespace
}  // namespace seqserve::ort
