// What seqserve/anomalies/route.py calls: joins the verdicts of a series' channels into scores
// and events. Arrays are dense, with the channels last.
#include <cstdint>
#include <memory>

#include "anomalies/group.h"

#define SEQSERVE_EXPORT extern "C" __attribute__((visibility("default")))

namespace seqserve::anomalies {
namespace {

constexpr double kBridgedSteps = 5;  // unflagged steps in a row that an event may hold
constexpr double kNoTime = -1e300;
constexpr size_t kChunkCells = 1 << 18;  // verdicts held at once

// A step, by the rows that were given before it and by its time.
struct Mark {
  double row, instant, wall;
};

struct Event {
  double series, open;
  Mark start, last;  // `last.row` counts that step too
  double score, channel, kind, value, expected;
};

// Joins steps into events.
struct Track {
  Event event;
  double idle;  // steps since its last

  // `step` is an event of one step, which may have begun earlier.
  void add(Event step) {
    if (step.start.row < event.last.row && !event.open) step.start = step.last, --step.start.row;
    if (event.open) {
      const double kind = std::max(event.kind, step.kind);
      const Mark start = event.start, last = step.last;
      if (step.score <= event.score) step = event;
      step.kind = kind, step.start = start, step.last = last;
    }
    event = step, event.open = 1, idle = -1;
  }

  // True if the event ends with this step.
  bool advance() {
    if (!event.open || ++idle <= kBridgedSteps) return false;
    event.open = 0;
    return true;
  }
};

// A series' state is this, then a `Lane` for each channel, then its groups. The codes of the
// channels' histories are apart.
struct Head {
  double rows, reference;
  Track flags, gaps;
};
struct Lane {
  Channel::Kept channel;
  Mark changed, vanished;  // where its run of equal values, or of missing ones, began
  double absent;
};
template <class Part>
constexpr size_t kNumbers = sizeof(Part) / sizeof(double);

size_t group_size(size_t channels, size_t first) {
  return std::min(kGroupChannels, channels - first);
}

size_t state_numbers(size_t channels) {
  size_t count = kNumbers<Head> + channels * kNumbers<Lane>;
  for (size_t first = 0; first < channels; first += kGroupChannels) {
    count += Group::size(group_size(channels, first));
  }
  return count;
}

double finite_or_nan(double x) { return std::abs(x) < 1e300 ? x : NAN; }

// One call's arrays, each with a row for each step of all its series.
struct Steps {
  const double *values, *guides;  // [channels]; guides may be null
  const double* times;            // [2]: the instant and the wall clock; or null
  const uint8_t* given;           // 0 for a step that had no row; or null
  double *scores, *expected, *reach;
  int64_t* causes;
};

class Detector {
 public:
  Detector(const Settings& settings, const Steps& steps, Event* events, size_t room)
      : settings_(settings),
        channels_(settings.channels),
        steps_(steps),
        events_(events),
        room_(room) {}

  void read_series(size_t series, size_t start, size_t stop, double* numbers, uint16_t* codes) {
    series_ = series, head_ = reinterpret_cast<Head*>(numbers);
    lanes_ = reinterpret_cast<Lane*>(head_ + 1);
    if (!head_->rows) head_->reference = settings_.reference;
    groups_.clear();
    double* kept = reinterpret_cast<double*>(lanes_ + channels_);
    for (size_t first = 0; first < channels_; first += kGroupChannels) {
      groups_.emplace_back(kept, group_size(channels_, first));
      kept += Group::size(group_size(channels_, first));
    }
    const size_t chunk = std::max<size_t>(kChunkCells / channels_, 512);
    for (size_t from = start; from < stop; from += chunk) {
      const size_t count = std::min(chunk, stop - from);
      verdicts_.resize(count * channels_);
      for (size_t c = 0; c < channels_; ++c) {
        channel_.attach(lanes_[c].channel, codes + c * kMemorySteps, settings_);
        for (size_t cell = c; cell < verdicts_.size(); cell += channels_) {
          const size_t at = from * channels_ + cell;
          verdicts_[cell] =
              channel_.read(steps_.values[at], steps_.guides ? steps_.guides[at] : NAN);
        }
      }
      for (size_t t = 0; t < count; ++t) join(from + t, &verdicts_[t * channels_]);
    }
    for (const Track* track : {&head_->flags, &head_->gaps}) {
      if (track->event.open) report(track->event);
    }
  }

  size_t reported = 0;

 private:
  void join(size_t t, const Verdict* verdicts) {
    const double* values = steps_.values + t * channels_;
    const double healthy = head_->reference - head_->rows;
    Mark here = {head_->rows, kNoTime, kNoTime};
    if (steps_.times) here.instant = steps_.times[2 * t], here.wall = steps_.times[2 * t + 1];
    head_->rows += !steps_.given || steps_.given[t];
    const Mark last = {head_->rows, here.instant, here.wall};

    size_t cause = 0, absent = 0;
    bool goes_on = false;
    for (size_t c = 0; c < channels_; ++c) {
      const Verdict& verdict = verdicts[c];
      steps_.expected[t * channels_ + c] = finite_or_nan(verdict.expected);
      steps_.reach[t * channels_ + c] = finite_or_nan(verdict.reach);
      if (verdict.surprise > verdicts[cause].surprise || std::isnan(verdicts[cause].surprise))
        cause = c;
      if (verdict.gap > verdicts[absent].gap) absent = c;
      goes_on |= verdict.goes_on;
      Lane& lane = lanes_[c];
      const bool missing = std::isnan(values[c]);
      if (missing && !lane.absent) lane.vanished = here;
      if (!missing && !verdict.repeats) lane.changed = here;
      lane.absent = missing;
    }
    double surprise = verdicts[cause].surprise, expected = verdicts[cause].expected;
    Kind kind = verdicts[cause].kind;
    const bool own_page = surprise > kPage;
    for (size_t g = 0; g < groups_.size(); ++g) {
      const size_t first = g * kGroupChannels;
      const auto found =
          groups_[g].read(verdicts + first, head_->reference > 0, healthy, settings_.hold);
      if (!(found.surprise > surprise) || found.error * settings_.direction < 0) continue;
      surprise = found.surprise;
      if (own_page) continue;  // a channel that pages by itself says more of what is wrong
      cause = first + found.channel, kind = found.kind, expected = values[cause] - found.error;
    }
    const double score = healthy > 0 ? NAN : score_of(surprise);
    steps_.scores[t] = score, steps_.causes[t] = cause;

    if (score > settings_.level || (goes_on && head_->flags.event.open)) {
      const Mark start = kind == kFlat ? lanes_[cause].changed : here;
      // A step that is not flagged can show only that a spike was the start of a shift.
      const bool shifts = kind == kShift && head_->flags.event.kind == kSpike;
      head_->flags.add({0, 1, start, last, score, double(cause),
                        double(score > settings_.level || shifts ? kind : kSpike),
                        or_zero(values[cause]), or_zero(expected)});
    }
    if (const double gap = score_of(verdicts[absent].gap); gap > settings_.level && healthy <= 0) {
      head_->gaps.add({0, 1, lanes_[absent].vanished, last, gap, double(absent), kMissing, 0,
                       or_zero(verdicts[absent].expected)});
    }
    for (Track* track : {&head_->flags, &head_->gaps}) {
      if (track->advance()) report(track->event);
    }
  }

  static double or_zero(double x) { return std::isfinite(x) ? x : 0; }

  void report(Event event) {
    event.series = series_;
    if (reported < room_) events_[reported++] = event;
  }

  const Settings settings_;
  const size_t channels_;
  const Steps steps_;
  Event* const events_;
  const size_t room_;
  Channel channel_;
  std::vector<Group> groups_;
  std::vector<Verdict> verdicts_;
  size_t series_;
  Head* head_;
  Lane* lanes_;
};

}  // namespace

// The doubles in a series' state. It also has `kMemorySteps` codes for each channel.
SEQSERVE_EXPORT int64_t seqserve_state_numbers(int64_t channels) { return state_numbers(channels); }

// Scores the steps [offsets[i], offsets[i + 1]) of each series, and returns how many events it
// wrote. `numbers` and `codes` hold each one's state, which is updated: zeros for a new series.
// If they are null, every series is new.
SEQSERVE_EXPORT int64_t seqserve_detect(int64_t count, int64_t room, const int64_t* offsets,
                                        const Settings* settings, double* numbers, uint16_t* codes,
                                        const double* values, const double* guides,
                                        const double* times, const uint8_t* given, double* scores,
                                        double* expected, double* reach, int64_t* causes,
                                        void* events) {
  const Steps steps = {values, guides, times, given, scores, expected, reach, causes};
  const auto detector =
      std::make_unique<Detector>(*settings, steps, static_cast<Event*>(events), room);
  const size_t channels = settings->channels, size = state_numbers(channels);
  std::vector<double> own_numbers;
  std::vector<uint16_t> own_codes(numbers ? 0 : channels * kMemorySteps);
  for (int64_t i = 0; i < count; ++i) {
    if (!numbers) own_numbers.assign(size, 0);
    detector->read_series(i, offsets[i], offsets[i + 1],
                          numbers ? numbers + i * size : own_numbers.data(),
                          numbers ? codes + i * channels * kMemorySteps : own_codes.data());
  }
  return detector->reported;
}

}  // namespace seqserve::anomalies
