// ItemSeasonV1. Its twin, with the reasons, is model_export/graph/forecaster.py.
#include "forecast/seasons.h"

#include "classical/season.h"
#include "classical/window.h"
#include "ort/operators.h"

namespace seqserve::forecast {
namespace {

using namespace classical;

constexpr size_t kFewSteps = 64, kFewCycles = 5, kSearchedSteps = 1024;
constexpr double kRounding = 1e-9;

// The shortest lag at which a short window repeats itself exactly, or 1.
size_t find_repeat(const Window& window) {
  for (size_t lag = 1; 2 * lag <= window.size; ++lag) {
    double pairs = 0, distance = 0;
    for (size_t age = 0; age + lag < window.size && distance < kRounding; ++age) {
      const double both = window.known[age] * window.known[age + lag];
      pairs += both, distance += both * std::abs(window.x[age] - window.x[age + lag]);
    }
    if (distance < kRounding && pairs >= lag) return lag;
  }
  return 1;
}

}  // namespace

size_t vote_on_season(const double* values, size_t steps, size_t channels, const int32_t* found) {
  const size_t kept = std::min(steps, kSearchedSteps);
  uint32_t votes[kLongestSeason + 1] = {};
  for (size_t channel = 0; channel < channels; ++channel) {
    const double* own = values + (steps - kept) * channels + channel;
    size_t season = found ? found[channel] : find_season(own, kept, channels, 0);
    if (season == 1 && steps <= kFewSteps) {
      Window window(steps);
      window.read(own, steps, channels);
      season = find_repeat(window);
    }
    if (channels == 1) return season;
    votes[season] += season > 1;
  }
  return std::max_element(votes + 1, std::end(votes)) - votes;
}

}  // namespace seqserve::forecast

namespace seqserve::ort {
namespace {

using namespace forecast;

Kernel item_seasons(const Node& node) {
  return [context = node.count("context")](const Call& call) {
    const Channels in(call, context);
    const int32_t* found = call.input("found").expect({in.items, in.channels}).as<int32_t>();
    const auto fits = [](int32_t season) {
      return season >= 1 && size_t(season) <= kLongestSeason;
    };
    if (!std::all_of(found, found + in.items * in.channels, fits)) fail("found must be 1 to 366");
    const auto per_item = [&](const char* name) {
      const Tensor tensor = call.input(name).expect({kFree});
      return [tensor, stride = broadcast_stride(tensor, 0, in.items)](size_t item) {
        const int32_t season = tensor.as<int32_t>()[item * stride];
        if (season >= 0) return size_t(season);
        fail(tensor.name + ("[" + std::to_string(item)) + "] is " + std::to_string(season) +
             ", but must be at least 0");
      };
    };
    const auto given = per_item("season"), calendar = per_item("calendar_season");
    int32_t* seasons = call.output<int32_t>(0, {in.items});
    for (size_t item = 0; item < in.items; ++item) {
      const size_t usual = calendar(item), length = in.length(item);
      const size_t voted =
          vote_on_season(in.oldest(item, 0), length, in.channels, found + item * in.channels);
      const bool few_cycles = usual < length && length < kFewCycles * usual;
      seasons[item] = int32_t(given(item) ? given(item) : voted == 1 && few_cycles ? usual : voted);
    }
  };
}

const Register registered({{"ItemSeasonV1",
                            {{"values", kDouble},
                             {"lengths", kInt32},
                             {"found", kInt32},
                             {"season", kInt32},
                             {"calendar_season", kInt32}},
                            item_seasons,
                            {kInt32}}});

}  // namespace
}  // namespace seqserve::ort
