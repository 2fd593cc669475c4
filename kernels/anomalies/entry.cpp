// What routes/anomalies/native.py calls. Arrays are dense, with the channels last.
#include <cstdint>

#include "anomalies/judge.h"
#include "anomalies/novelty.h"
#include "classical/season.h"

#define SEQSERVE_EXPORT extern "C" __attribute__((visibility("default")))

using namespace seqserve;
using namespace seqserve::anomalies;

namespace {

constexpr int64_t kSeasonSteps = 2048;  // the newest that the season is chosen from

// Keeps values within one width of their middle 90%, or else a huge spike would hide the season.
void pull_in(classical::Window& window) {
  classical::Doubles sorted;
  for (size_t t = 0; t < window.size(); ++t) {
    if (window.known[t]) sorted.push_back(window.x[t]);
  }
  if (sorted.size() < 2) return;
  const auto low = sorted.begin() + sorted.size() / 20,
             high = sorted.end() - 1 - sorted.size() / 20;
  std::nth_element(sorted.begin(), low, sorted.end());
  std::nth_element(low + 1, high, sorted.end());
  const double width = *high - *low;
  if (width == 0) return;
  for (size_t t = 0; t < window.size(); ++t) {
    window.x[t] = std::clamp((window.x[t] - *low) / width, -1.0, 2.0) * window.known[t];
  }
}

// A model's own season, or else the one that the first `steps` show. It must fit in them twice.
size_t season_before(const double* values, int64_t steps, int64_t stride, int64_t own,
                     int64_t calendar) {
  if (own > 1 && 2 * own <= steps) return own;
  const int64_t kept = std::min(steps, kSeasonSteps);
  classical::Window window(values + (steps - kept) * stride, kept, stride);
  pull_in(window);
  return classical::season_of(window, 2 * calendar <= steps ? calendar : 0);
}

}  // namespace

// Reads each history from its first row. Its season comes from its first `season_steps`, and
// `steps` gets its rows from `first_kept` on. `share` is that of the errors outside the band.
SEQSERVE_EXPORT void seqserve_track(int64_t histories, int64_t channels, int64_t own_season,
                                    int64_t calendar_season, double share, const int64_t* offsets,
                                    const int64_t* season_steps, const int64_t* first_kept,
                                    double* values, Step* steps) {
  for (int64_t history = 0; history < histories; ++history) {
    const int64_t length = offsets[history + 1] - offsets[history], first = first_kept[history];
    for (int64_t channel = 0; channel < channels; ++channel) {
      double* own = values + offsets[history] * channels + channel;
      Tracker tracker(
          season_before(own, season_steps[history], channels, own_season, calendar_season));
      Novelty novelty;
      for (int64_t t = 0; t < length; ++t) {
        const double seasonal = tracker.seasonal_part();
        const double usual = t >= first ? tracker.usual_error(share) : 0;
        Step step = tracker.read(own[t * channels]);
        step.usual = usual, step.novelty = novelty.add(step, seasonal);
        own[t * channels] = step.cleaned;
        if (t >= first) steps[(t - first) * channels + channel] = step;
      }
    }
    steps += (length - first) * channels;
  }
}

// Block b has `lengths[b]` of `steps` from `starts[b]` on, and `horizon` rows of `forecasts`. The
// verdicts on all but its first `unscored[b]` steps go to `verdicts`, end to end.
SEQSERVE_EXPORT void seqserve_judge(int64_t blocks, int64_t channels, int64_t horizon, double edge,
                                    const int64_t* starts, const int64_t* lengths,
                                    const int64_t* unscored, const Step* steps,
                                    const double* forecasts, Verdict* verdicts) {
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      Judge judge(edge);
      for (int64_t t = 0; t < lengths[block]; ++t) {
        // A series' first block has no forecast, and may be longer than one.
        const double forecast =
            t < horizon ? forecasts[(block * horizon + t) * channels + channel] : NAN;
        const Verdict verdict =
            judge.read(steps[(starts[block] + t) * channels + channel], forecast);
        if (t >= unscored[block]) verdicts[(t - unscored[block]) * channels + channel] = verdict;
      }
    }
    verdicts += (lengths[block] - unscored[block]) * channels;
  }
}
