// Judges one channel a step at a time, from its earlier steps alone.
#pragma once

#include <cstring>

#include "anomalies/novelty.h"
#include "anomalies/tracker.h"

namespace seqserve::anomalies {

enum Kind { kSpike, kShape, kShift, kFlat, kMissing };  // an event has the last that applies

struct Settings {
  double season, cycle;  // the calendar's short and long one, or 0
  double hold;           // the steps after which a new level is the usual one
  double channels;       // they share the chance of a false flag
  double direction;      // 1 for up, -1 for down, and 0 for both
  double level;
  double reference;  // the rows of a new series that are known to be healthy
};

struct Verdict {
  double expected = NAN, reach = NAN;  // from there to either edge of the band
  double surprise = NAN;
  double gap = 0;       // the surprise of the run of missing values that this step is in
  double signal = NAN;  // the value, or a counter's gain; expected, in a short gap
  Kind kind = kSpike;
  bool goes_on = false;   // it is part of what has just paged
  bool repeats = false;   // the signal before it
  bool relearnt = false;  // the signal means something else from here on
};

class Channel {
  // What is learnt of the signal. It is learnt again if the channel turns out to be a counter.
  struct Learnt {
    History::Kept history;
    Profile::Kept profile;
    Tracker tracker;
    Tail tail;
    Novelty novelty;
    Runs repeats;
    double values, previous, absent;    // signals so far, the last one, and missing steps since
    double errors, variance, outliers;  // errors so far, and the recent share of large ones
    double error, followed;  // the last one, and how far the tracker moved if it was large
    double streaks;          // the correlation of one error's sign with the next's
    double unit, changes;    // the smallest change so far, and their number
    double resting, rests;   // the value that last repeated, and its runs in a row
    double run, run_size, run_surprise;  // steps in a row far off on one side, and their worst
    double shifted_until;                // a new shape before this step comes from a shift
    double held, shift, flat;  // a fault: the steps and size of a shift, or whether it is flat
  };

 public:
  struct Kept {
    Learnt learnt;
    Runs gaps;
    double reading, readings, unread;  // the last value, their number, and missing steps since
    double rises, fell, counts;        // whether it ever fell, and whether it is a counter
  };

  Channel() : profile_(&history_) {}

  void attach(Kept& kept, uint16_t* codes, const Settings& settings) {
    kept_ = &kept, learnt_ = &kept.learnt, codes_ = codes, settings_ = settings;
    cycle_ = index_below(settings.cycle, kLongestSeason + 1);
    const double chance =
        -std::expm1(std::log1p(-std::exp(-surprise_at(settings.level))) / settings.channels);
    threshold_ = std::max(0.0, -std::log(chance / sides()));
    history_.attach(kept.learnt.history, codes);
    profile_.attach(kept.learnt.profile);
  }

  // `value` is NaN where it is missing. `guide` is the change that a network expects, or NaN.
  Verdict read(double value, double guide) {
    Kept& k = *kept_;
    const bool missing = std::isnan(value);
    if (missing && !k.readings) return {};
    const bool relearnt = !missing && k.readings && recognize_counter(value);
    Verdict verdict = k.counts ? judge_gain(value) : judge(value, guide);
    verdict.relearnt = relearnt, verdict.gap = k.gaps.add(missing, kShortestGap);
    if (missing) {
      ++k.unread;
    } else {
      k.reading = value, k.unread = 0, ++k.readings;
    }
    return verdict;
  }

 private:
  static constexpr double kLeastValues = 10, kScaleSteps = 256, kCounterRises = 24;
  static constexpr double kShiftSteps = 3, kRampSteps = 10;
  static constexpr double kShortestGap = 3, kShortestFlat = 6, kShortestRest = 128;
  static constexpr double kLongestFlat = 2048;
  static constexpr double kHeld = 10, kMostDoubted = 14;  // in surprise

  // A counter has risen often and never fallen, except to start again from near zero. When that
  // becomes true or false, the history is read again, as gains or as values.
  bool recognize_counter(double value) {
    Kept& k = *kept_;
    k.rises += value > k.reading;
    const bool resets = k.counts && value >= 0 && value < k.reading / 4;
    if (value < k.reading && !resets) k.fell = 1;
    const bool counts = !k.fell && k.rises >= kCounterRises;
    if (counts == bool(k.counts)) return false;
    k.counts = counts;
    std::vector<double> signals;  // the newest first
    double level = k.reading;
    const size_t read = history_.size() - index_below(k.unread, history_.size() + 1);
    for (size_t step = read; step-- > history_.oldest() + counts; level -= history_[step]) {
      signals.push_back(counts ? history_[step] - history_[step - 1] : level);
    }
    std::memset(static_cast<void*>(learnt_), 0, sizeof *learnt_);
    attach(k, codes_, settings_);
    for (size_t i = signals.size(); i--;) judge(signals[i], NAN);
    return true;
  }

  Verdict judge_gain(double value) {
    const double before = kept_->reading, steps = kept_->unread + 1;
    const bool resets = value < before;  // so its gain is not known
    Verdict verdict = judge(resets ? NAN : (value - before) / steps, NAN);
    verdict.expected = resets ? value : before + verdict.expected * steps;
    verdict.reach *= steps;
    if (resets) verdict.surprise = 0;
    return verdict;
  }

  Verdict judge(double value, double guide) {
    Learnt& l = *learnt_;
    if (!l.values && std::isnan(value)) return {};
    if (!l.values) l.tracker.jump_to(value);
    l.tracker.choose_season(history_, index_below(settings_.season, kLongestSeason + 1));
    const double noise = std::sqrt(l.variance), unit = rounding_unit(value);
    const double expected = l.tracker.predict(history_, cycle_, guide, noise);
    const double scale =
        std::max({noise, unit / 2, 1e-6 * std::abs(expected), 1e-4 * l.profile.unit, kTiny});
    const bool ready = l.values >= kLeastValues;
    Verdict verdict;
    if (ready)
      verdict.expected = expected, verdict.reach = scale * l.tail.size_of(undoubted(threshold_));
    if (std::isnan(value)) {
      l.tracker.skip();
      profile_.add(l.held || l.flat ? l.previous : expected);
      if (++l.absent > 1) profile_.forget_recent();
      if (l.absent < kShortestGap) verdict.signal = expected;
      return verdict;
    }

    double error = l.tracker.excuse(value, history_, cycle_, scale);
    // The step after an error that was followed may simply be back to normal.
    if (std::abs(error + l.followed) < std::abs(error)) error += l.followed;
    // A wild value would coarsen the rounding of its block of the history.
    const double wild = std::max(2000.0, 100 * l.tail.largest_usual()) * scale;
    const bool tamed = ready && !l.run && !l.held && !l.flat && std::abs(value - l.previous) > wild;
    profile_.add(tamed ? expected + clip(value - expected, wild) : value);
    verdict.signal = value, verdict.repeats = l.values && value == l.previous;
    const Error step = {value, value - l.previous, error, scale, 0, unit};
    if (!ready) {
      count_repeats(value, verdict.repeats);
      if (l.values)
        learn_errors(error, scale, INFINITY), l.tail.add(std::min(std::abs(error) / scale, 3.0));
      l.tracker.learn(value, INFINITY, false);
    } else if (!judge_fault(step, verdict)) {
      judge_error(step, expected, verdict);
    }
    if (l.values && !verdict.repeats) {
      l.unit = l.changes++ ? std::min(l.unit, std::abs(step.change)) : std::abs(step.change);
    }
    l.previous = value, l.error = error, l.absent = 0, ++l.values;
    return verdict;
  }

  // True for a step that is part of a fault, or ends one. Nothing is learnt from those.
  bool judge_fault(const Error& step, Verdict& verdict) {
    Learnt& l = *learnt_;
    const double flat = count_repeats(step.value, verdict.repeats);
    // A short history cannot say for long what is usual.
    const double hold = std::min(settings_.hold, square(l.values - l.held) / 1000);
    const bool shifted =
        l.held && l.held < hold && step.error / l.shift > 0.5 && step.change / l.shift > -0.5;
    if (flat || shifted) {
      const double size = std::abs(step.error) / step.scale;
      const double far = shifted ? std::max(shared(surprise_of(size)), kPage + 1 / l.held) : 0;
      const bool wanted = size < kOutlier || is_wanted(step.error);
      verdict.surprise = wanted ? std::max(flat, far) : 0;
      verdict.kind = flat ? kFlat : kShift;
      l.held += bool(l.held), l.flat = bool(flat);
      l.tracker.skip();
      return true;
    }
    if (!l.held && !l.flat) return false;
    // It is over, or it is the new normal.
    l.tracker.jump_to(step.value);
    profile_.forget_recent();
    l.novelty.settle();
    verdict.surprise = l.held = l.flat = l.run = l.followed = 0;
    return true;
  }

  void judge_error(Error step, double expected, Verdict& verdict) {
    Learnt& l = *learnt_;
    const double distance = std::abs(step.error) / step.scale;
    const bool lasts = l.run && distance > 2 && step.error * l.error > 0;
    // A run that began gently is judged by how fast it moves.
    const bool gentle = lasts && l.run_surprise < kPage;
    const double size =
        gentle ? std::min(distance, std::abs(step.error - l.error) / step.scale) : distance;
    const bool far = lasts || size > std::max(kOutlier, l.tail.largest_usual());
    step.surprise = surprise_of(size);

    double own = shared(step.surprise);
    const Novelty::Found novel = l.novelty.weigh(step, profile_, l.values);
    const double joint =
        novel.surprise - (novel.surprise < kPage ? std::log(settings_.channels) : 0);
    // A spike that has come twice before, as a nightly job's does, pages no more.
    const bool recurs =
        l.values > 500 && l.novelty.is_familiar() && l.tail.count_from(size / 2) > 1.8;
    if (own > kPage && recurs) own = kPage - 1 / own;
    const bool by_shape = joint > own && !far && step.surprise < kRare;
    const bool wanted = is_wanted(by_shape ? l.novelty.lean() : step.error);
    verdict.surprise = wanted ? std::max(own, joint) : 0;
    verdict.goes_on = wanted && novel.goes_on;
    verdict.kind = !by_shape ? kSpike : l.values < l.shifted_until ? kShift : kShape;

    if (l.run && !lasts) end_run();
    if (!far) l.tail.add(size);
    learn_errors(step.error, step.scale, kOutlier * step.scale);
    l.tracker.learn(step.value, kOutlier * step.scale, far);
    l.followed = !far && size > 2.5 ? l.tracker.level() - expected : 0;
    if (far && extend_run(step, size, std::max(own, joint))) {
      verdict.kind = kShift, verdict.goes_on = wanted;
    }
  }

  // True once the run is a shift. The tracker then moves to the new level, unless that is held
  // to be a fault.
  bool extend_run(const Error& step, double size, double surprise) {
    Learnt& l = *learnt_;
    l.run_size = std::max(l.run ? l.run_size : 0, size);
    l.run_surprise = std::max(l.run ? l.run_surprise : 0, surprise);
    const bool paged = l.run_surprise > kPage;
    const bool ramps = paged && step.error / l.error > 1.1 && l.run < kRampSteps;
    if (++l.run < kShiftSteps) return false;
    if (ramps) return true;
    const double distance = std::abs(step.error) / step.scale;
    if (paged && shared(surprise_of(distance)) > kHeld && is_new_level(step)) {
      l.held = l.run, l.shift = step.error;
    } else {
      l.tracker.jump_to(step.value), l.shifted_until = l.values + kRampSteps;
    }
    end_run();
    return true;
  }

  // A run counts as one error, so that one incident does not make the next usual.
  void end_run() { learnt_->tail.add(learnt_->run_size), learnt_->run = 0; }

  // Whether the channel is seldom this far out, at least at this time of its cycle. If not, it
  // has only gone back to a known level.
  bool is_new_level(const Error& step) const {
    const size_t size = history_.size(), kept = size - history_.oldest();
    const auto gap_to = [&](size_t at) { return (step.value - history_[at]) / step.error; };
    double as_far = -learnt_->run;
    for (size_t at = history_.oldest(); at < size; ++at) as_far += gap_to(at) < 0.25;
    const bool untimely = cycle_ && kept > cycle_ && gap_to(size - 1 - cycle_) > 0.75;
    return as_far < (untimely ? 0.4 : 0.15) * kept;
  }

  // The surprise of the run of equal values so far. A value at which the channel often rests, as
  // an idle one does at 0, must last much longer.
  double count_repeats(double value, bool repeats) {
    Learnt& l = *learnt_;
    if (!repeats && l.repeats.length()) {
      l.rests = l.previous == l.resting ? l.rests + 1 : 1, l.resting = l.previous;
    }
    const bool rests = value == l.resting && l.rests >= 2;
    const double surprise = l.repeats.add(repeats, rests ? kShortestRest : kShortestFlat);
    return l.repeats.length() > kLongestFlat ? 0 : surprise;
  }

  // The step by which the values are rounded, or 0. Until there have been a few changes, it must
  // look like one: at most 1, small beside the value, and a divisor of it.
  double rounding_unit(double value) const {
    const Learnt& l = *learnt_;
    const double unit = l.changes ? l.unit : std::abs(value - l.previous);
    if (l.changes >= 5) return unit;
    const double units = std::abs(l.previous) / unit;
    return unit <= 1 && units >= 10 && std::abs(units - std::round(units)) < 1e-6 ? unit : 0;
  }

  // An outlier counts only up to the limit, unless there is a burst of them.
  void learn_errors(double error, double scale, double limit) {
    Learnt& l = *learnt_;
    if (std::abs(error) > scale / 1000)
      l.streaks += (sign(error) * sign(l.error) - l.streaks) / std::min(l.errors + 64, 256.0);
    l.outliers += ((std::abs(error) > limit) - l.outliers) / 16;
    if (l.outliers < 0.3) error = clip(error, limit);
    // The first errors are the least typical, so each weighs as much as its number.
    l.variance += std::max(2 / (++l.errors + 1), 1 / kScaleSteps) * (square(error) - l.variance);
  }

  // Errors that come in streaks show a curve that the tracker cannot follow. They are doubted,
  // which leaves such a channel to its shapes.
  double doubt() const { return 1 + 2 * std::max(learnt_->streaks - 0.04, 0.0); }
  double surprise_of(double size) const {
    const double surprise = learnt_->tail.surprise(size);
    return surprise - std::min(surprise, kMostDoubted) * (1 - 1 / doubt());
  }
  double undoubted(double surprise) const {
    return std::min(surprise * doubt(), surprise + kMostDoubted * (1 - 1 / doubt()));
  }

  bool is_wanted(double error) const { return error * settings_.direction >= 0; }
  double sides() const { return settings_.direction ? 0.5 : 1; }

  // The surprise that any channel is as far off, on a side that is asked for (Šidák's rule).
  double shared(double own) const {
    const double channels = settings_.channels;
    if (channels == 1 || own > 30) return own - std::log(channels * sides());
    return -std::log(-std::expm1(channels * std::log1p(-std::exp(-own) * sides())));
  }

  History history_;
  Profile profile_;
  Kept* kept_;
  Learnt* learnt_;
  uint16_t* codes_;
  Settings settings_;
  size_t cycle_;
  double threshold_;  // the surprise of an error at the edge of the band
};

}  // namespace seqserve::anomalies
