// Learns a series' yearly profile and its special days, such as a month's end or a holiday's eve.
// Each is kept only where it predicts the steps that it was not learned from.
#pragma once

#include <utility>

#include "calendar/dates.h"
#include "calendar/statistics.h"

namespace seqserve::calendar {

constexpr int kProfileDays = 15, kLevelDays = 29, kLevelWeeks = 9;  // of running medians
constexpr int kChangeDays = 28;  // over which the level's changes are taken
// The share of those changes that a profile may leave. A weaker profile does harm.
constexpr float kLeftByProfile = 0.55f;
// No profile is tried where the changes differ from the last year's by this share of their sizes.
// Chance gives 0.71, and a profile that is kept about 0.3.
constexpr float kUnlikeYears = 0.6f;
constexpr int kRounds = 4;                // each adds the grouping of days that helps most
constexpr float kHolidayPriority = 1.5f;  // a fixed holiday is a date too, and should be a holiday
constexpr float kLeastNoise = 1e-5f;      // below it lies rounding
// The squared standard errors that a group's mean must pass, in each grouping.
constexpr float kStrictness[kGroupings] = {9, 8, 8, 8, 8, 8, 11, 11, 11, 11, 6, 7, 7};
constexpr float kWeeksStrictness = 9;
// Days of the month are also tried on the newest half year alone, since a custom may begin or end.
constexpr int kRecentDays = 184;
constexpr float kRecentStrictness = 25;

struct Effect {
  double calendar = 0, holidays = 0;
};

class Effects {
 public:
  bool dated = false;   // the calendar has an effect
  bool yearly = false;  // some days of the year have an effect, which may be that of a holiday

  bool any() const { return dated || yearly; }

  void clear() {
    dated = yearly = false;
    tables_.clear();
    profile_.clear();
    by_date_.clear();
  }

  // Learns from `x`, whose steps start on the day `first`, and whose mean size is 1.
  void learn(const Floats& x, int64_t first, const Calendar& calendar, bool only_holidays) {
    calendar_ = calendar, first_ = first, count_ = x.size();
    const bool weekly = calendar.step == 7;
    if (weekly) {
      take_running_median<kLevelWeeks>(x, level_);
    } else {
      take_running_median<kLevelDays>(x, level_);
    }
    left_ = x;
    if (!weekly && !only_holidays && repeats_yearly()) learn_profile(x);
    for (int i = 0; i < count_; ++i) left_[i] -= level_[i];
    centre_weekdays();
    if (weekly) learn_weeks();

    groupings_.clear();
    if (weekly) add_grouping(kTurnOfMonth);
    for (int each = kDay; each < kGroupings; ++each) {
      if (each < kNearHoliday ? !weekly && !only_holidays : calendar.holidays.keys != nullptr)
        add_grouping(each);
    }
    if (!weekly && !only_holidays && count_ > 2 * kRecentDays) {
      for (int each = kDay; each < kDate; ++each) {
        add_grouping(each);
        groupings_.back().since = (count_ - kRecentDays) / kBlock * kBlock;
      }
    }
    if (groupings_.empty()) return;
    sum_groups();
    for (int round = 0; round < kRounds && learn_best_grouping();) ++round;
  }

  Effect find_effect(int64_t day) const {
    Effect found;
    if (!by_date_.empty()) {
      const uint64_t place = day - first_;
      found.calendar =
          place < profile_.size() ? profile_[place] : by_date_[calendar_.find_key(kDate, day) - 1];
    }
    for (const auto& [grouping, since, means] : tables_) {
      if (day < since) continue;
      const float mean = means[calendar_.find_key(grouping, day)];
      (grouping < kNearHoliday ? found.calendar : found.holidays) += mean;
    }
    return found;
  }

 private:
  static constexpr int kBlock = 8;  // steps that are added to their groups at a time

  struct Table {
    int grouping;
    int64_t since;  // the first day that it applies to
    Floats means;   // by key
  };

  struct Groups {
    int grouping, size;
    const Key* keys;             // of each step
    int since = 0;               // the first step that counts
    Moments* moments = nullptr;  // of each key
    float reach = 0;             // the most that its means can gain

    bool of_holidays() const { return grouping >= kNearHoliday; }
    float find_limit(float noise) const {
      return (since ? kRecentStrictness : kStrictness[grouping]) * noise * noise;
    }
    float find_priority() const { return of_holidays() ? kHolidayPriority : 1; }

    // What happened once on some date is no pattern, unless that was a holiday.
    float find_mean(int key, float limit) const {
      const Moments group = moments[key];
      return stands_out(group, limit) && group[0] > !of_holidays() ? shrink_mean(group, limit) : 0;
    }
  };

  // Counts the years back from the newest step. Steps outside all of them get `kYears`.
  int find_year(int i) const {
    const int age = (count_ - 1 - i) * calendar_.step;
    return age < 0 ? kYears : std::min(4 * age / int(4 * kYear), kYears);
  }

  float measure_noise() const {
    const float* left = left_.data();
    const float sum = sum_steps(count_, [=](int i) { return or_zero(std::abs(left[i])); });
    return std::max(1.25f * sum / seen_, kLeastNoise);
  }

  // One huge value has moved its weekday's mean, so the means are taken again, of clipped values.
  void centre_weekdays() {
    float* left = left_.data();
    const int period = 7 / calendar_.step;
    const auto counts = sum_weekdays(count_, period, [=](int i) { return count_seen(left[i]); });
    seen_ = std::accumulate(counts.begin(), counts.begin() + period, 0.f);
    const float limit = 3 * measure_noise();
    auto means = sum_weekdays(
        count_, period, [=](int i) { return std::max(-limit, std::min(or_zero(left[i]), limit)); });
    for (int lane = 0; lane < kLanes; ++lane) means[lane] /= std::max(counts[lane], 1.f);
    visit_steps(count_, [=](int i, int lane) { left[i] -= means[lane]; });
  }

  // Whether the level's changes resemble those of a year before. It spares most series the profile.
  bool repeats_yearly() const {
    const int pairs = count_ - int(kYear) - kChangeDays;
    if (pairs < 90) return false;
    const float *early = level_.data(), *late = early + int(kYear);
    const auto resemble = [&](auto size) {
      const auto change = [](const float* level) { return level[kChangeDays] - level[0]; };
      const auto apart = [=](int i) { return or_zero(size(change(late + i) - change(early + i))); };
      const auto both = [=](int i) {
        return or_zero(size(change(late + i)) + size(change(early + i)));
      };
      return sum_steps(pairs, apart) < kUnlikeYears * sum_steps(pairs, both);
    };
    return resemble([](float x) { return std::abs(x); }) || resemble([](float x) { return x * x; });
  }

  // Subtracts the mean of the year around each day, which goes on in a straight line at both ends.
  Floats remove_trend(const Floats& x) const {
    constexpr int kHalf = int(kYear) / 2;
    std::vector<double> sums(count_ + 1), counts(count_ + 1);
    double sum = 0, seen = 0;
    int last = 0;
    for (int i = 0; i < count_; ++i) {
      if (x[i] == x[i]) sum += x[i], ++seen, last = i;
      sums[i + 1] = sum, counts[i + 1] = seen;
    }
    const auto average_year = [&](int middle) {
      const int low = std::max(middle - kHalf, 0), high = std::min(middle + kHalf + 1, count_);
      return (sums[high] - sums[low]) / std::max(counts[high] - counts[low], 1.0);
    };
    last = std::max(last - kHalf, kHalf);
    const int apart = std::clamp(last - kHalf, 1, int(kYear));
    const double early = (average_year(kHalf + apart) - average_year(kHalf)) / apart;
    const double late = (average_year(last) - average_year(last - apart)) / apart;
    Floats level(count_);
    for (int i = 0; i < count_; ++i) {
      const int middle = std::clamp(i, kHalf, last);
      level[i] = x[i] - average_year(middle) - (i - middle) * (i < kHalf ? early : late);
    }
    return level;
  }

  // Takes the yearly profile out of `left_` and `level_`, if it helps. Each year gets the profile
  // of the others, so what is left of it is as uncertain as the future will be.
  void learn_profile(const Floats& x) {
    constexpr int kEdge = kProfileDays / 2;
    const Key* dates = Dates::get().find_keys(kDate, first_ - kEdge) + kEdge;
    const Floats flat = remove_trend(x);
    std::array<std::array<float, kDates>, kYears + 1> years, sorted;
    for (auto& year : years) year.fill(kInfinity);
    for (int i = 0; i < count_; ++i) {
      if (flat[i] == flat[i]) years[find_year(i)][dates[i] - 1] = flat[i];
    }
    sorted = years;
    std::array<int, kDates> counts{};
    for (int year = 0; year < kYears; ++year) {
      for (int date = 0; date < kDates; ++date) counts[date] += years[year][date] < kInfinity;
      for (int place = year; place > 0; --place) {
        for (int date = 0; date < kDates; ++date) {
          const float low = sorted[place - 1][date], high = sorted[place][date];
          sorted[place - 1][date] = std::min(low, high), sorted[place][date] = std::max(low, high);
        }
      }
    }
    const auto take_median_without = [&](int year, int date) {
      const float own = years[year][date];
      const int count = counts[date] - (own < kInfinity);
      const auto pick = [&](int at) { return sorted[at + (sorted[at][date] >= own)][date]; };
      return count ? (pick((count - 1) / 2) + pick(count / 2)) / 2 : kMissing;
    };

    Floats medians(kDates + 2 * kEdge), whole, others, level;
    for (int i = 0; i < kDates + 2 * kEdge; ++i)
      medians[i] = take_median_without(kYears, (i + kDates - kEdge) % kDates);
    take_running_median<kProfileDays>(medians, whole);
    medians.resize(count_ + 2 * kEdge);
    for (int i = -kEdge; i < count_ + kEdge; ++i)
      medians[i + kEdge] = take_median_without(find_year(i), dates[i] - 1);
    take_running_median<kProfileDays>(medians, others);
    Floats profile(count_), left(count_), tested(count_);
    for (int i = 0; i < count_; ++i) {
      const float other = others[i + kEdge];
      profile[i] = other == other ? other : or_zero(whole[dates[i] - 1 + kEdge]);
      left[i] = x[i] - profile[i];
      tested[i] = 0 * (x[i] + other);
    }
    take_running_median<kLevelDays>(left, level);
    if (!steadies_level(level, tested)) return;
    for (int date = 0; date < kDates; ++date) by_date_.push_back(or_zero(whole[date + kEdge]));
    profile_.swap(profile), left_.swap(left), level_.swap(level);
    dated = true;
  }

  // Whether this level changes far less than `level_`, on the steps at which `tested` is not NaN.
  bool steadies_level(const Floats& level, const Floats& tested) const {
    const auto sum_changes = [&](const Floats& of, auto size) {
      return sum_steps(count_ - kChangeDays, [&](int i) {
        return or_zero(size(of[i + kChangeDays] - of[i]) + tested[i + kChangeDays] + tested[i]);
      });
    };
    const auto absolute = [](float x) { return std::abs(x); };
    const auto square = [](float x) { return x * x; };
    const float count = sum_changes(level, [](float) { return 1.f; });
    const float before = sum_changes(level_, absolute);
    if (count <= 300 || before <= kLeastNoise * count) return false;
    const float share = kLeftByProfile - 60 / count;  // few years may agree by chance
    // The squares find a short, steep peak.
    return sum_changes(level, absolute) < share * before ||
           sum_changes(level, square) < share * share * sum_changes(level_, square);
  }

  // Learns the effects of weeks that are fixed by a date, such as the last before Christmas.
  //
  // Seven runs of seven dates hold a week's date, and each year has one week in each run. The week
  // takes the run on which the years agree best, so a year of 53 weeks shifts nothing.
  void learn_weeks() {
    const auto find_date = [&](int i) { return calendar_.find_key(kDate, first_ + 7 * i) - 1; };
    const auto find_run = [](int date, int back) { return date - back + (date < back) * kDates; };
    std::array<std::array<float, kDates>, kYears + 1> years;
    for (auto& year : years) year.fill(kMissing);
    for (int i = 0; i < count_; ++i) {
      if (left_[i] != left_[i]) continue;
      auto& year = years[find_year(i)];
      for (int back = 0, date = find_date(i); back < 7; ++back) {
        float& value = year[find_run(date, back)];
        value = value > left_[i] ? value : left_[i];
      }
    }
    std::array<Moments, kDates> all{}, runs;
    for (int year = 0; year <= find_year(0); ++year) {
      for (int run = 0; run < kDates; ++run) all[run] += make_moments(years[year][run]);
    }
    std::array<float, kDates> spreads;
    const auto leave_out = [&](int year) {
      float most = 0;
      for (int run = 0; run < kDates; ++run) {
        runs[run] = all[run] - make_moments(years[year][run]);
        most = std::max(most, runs[run][0]);
      }
      for (int run = 0; run < kDates; ++run) {
        const float count = runs[run][0], sum = runs[run][1], squares = runs[run][2];
        const float spread = count > 1 ? (count * squares - sum * sum) / (count * (count - 1)) : 0;
        spreads[run] = count < most - 1 ? kInfinity : spread;
      }
    };
    const float noise = measure_noise(), limit = kWeeksStrictness * noise * noise;
    const auto predict = [&](int date) {
      int best = date;
      for (int back = 1; back < 7; ++back) {
        if (spreads[find_run(date, back)] < spreads[best]) best = find_run(date, back);
      }
      return shrink_mean(runs[best], limit);
    };
    Trial trial(noise);
    for (int i = 0; i < count_; ++i) {
      if (i == 0 || find_year(i) != find_year(i - 1)) leave_out(find_year(i));
      trial.add(left_[i], predict(find_date(i)));
    }
    if (trial.measure_gain() == 0) return;
    leave_out(kYears);
    for (int date = 0; date < kDates; ++date) by_date_.push_back(predict(date));
    for (int i = 0; i < count_; ++i) left_[i] -= by_date_[find_date(i)];
    dated = yearly = true;
  }

  void add_grouping(int grouping) {
    if (const Key* keys = calendar_.find_keys(grouping, first_, count_)) {
      groupings_.push_back({grouping, calendar_.count_keys(grouping), keys});
      return;
    }
    std::vector<Key>& keys = own_keys_[grouping];
    keys.resize(count_);
    for (int i = 0; i < count_; ++i)
      keys[i] = calendar_.find_key(grouping, first_ + i * calendar_.step);
    groupings_.push_back({grouping, calendar_.count_keys(grouping), keys.data()});
  }

  void sum_groups() {
    size_t size = 0;
    for (const Groups& groups : groupings_) size += groups.size;
    moments_.resize(size);
    std::memset(moments_.data(), 0, size * sizeof(Moments));
    for (Groups& groups : groupings_) groups.moments = &moments_[size -= groups.size];
    // The groupings take turns, so that a run of equal keys in one does not make all wait.
    for (int start = 0; start < count_; start += kBlock) {
      Moments steps[kBlock];
      const int count = std::min(kBlock, count_ - start);
      for (int i = 0; i < kBlock; ++i) steps[i] = make_moments(i < count ? left_[start + i] : 0);
      for (const Groups& groups : groupings_) {
        if (start < groups.since) break;  // the recent ones come last
        Moments* const moments = groups.moments;
        const Key* const keys = groups.keys + start;
        for (int i = 0; i < kBlock && i < count; ++i) moments[keys[i]] += steps[i];
      }
    }
    for (Groups& groups : groupings_) groups.moments[0] = Moments{kInfinity};  // never stands out
  }

  // Gives how far the groups' means would move the steps, or 0 if too little to beat chance.
  static float measure_reach(const Groups& groups, float noise) {
    const float limit = groups.find_limit(noise);
    float moved = 0, energy = 0;
    for (int key = 1; key < groups.size; ++key) {
      if (const float mean = groups.find_mean(key, limit)) {
        moved += groups.moments[key][0] * std::abs(mean);
        energy += groups.moments[key][0] * mean * mean;
      }
    }
    return std::sqrt(energy) > Trial::kDeviations * noise ? moved * groups.find_priority() : 0;
  }

  // Predicts each step by the others in its group.
  float measure_gain(const Groups& groups, float noise) const {
    const float limit = groups.find_limit(noise);
    Trial trial(noise);
    for (int i = groups.since; i < count_; ++i) {
      const Moments group = groups.moments[groups.keys[i]];
      const float sum = group[1] - left_[i];
      if (sum * sum > limit * (group[0] - 1))
        trial.add(left_[i], shrink_mean(group - make_moments(left_[i]), limit));
    }
    return trial.measure_gain() * groups.find_priority();
  }

  // Finds the step from which these means save the most, at or before the first that showed them.
  int find_beginning(const Groups& groups, const Floats& means) const {
    int since = groups.since;
    float saved = 0;
    for (int i = since - 1; i >= 0; --i) {
      saved += or_zero(std::abs(left_[i]) - std::abs(left_[i] - means[groups.keys[i]]));
      if (saved > 0) since = i, saved = 0;
    }
    return since;
  }

  // Keeps the grouping whose means best predict the steps left out of them. False if none helps.
  bool learn_best_grouping() {
    const float noise = measure_noise();
    for (Groups& groups : groupings_) groups.reach = measure_reach(groups, noise);
    const auto reaches_less = [](const Groups& a, const Groups& b) { return a.reach < b.reach; };
    const Groups* best = nullptr;
    for (float most = 0;;) {
      Groups& groups = *std::max_element(groupings_.begin(), groupings_.end(), reaches_less);
      if (!(std::exchange(groups.reach, 0) > most)) break;
      if (const float gain = measure_gain(groups, noise); gain > most) best = &groups, most = gain;
    }
    if (!best) return false;
    Floats means(best->size);
    for (int key = 1; key < best->size; ++key)
      means[key] = best->find_mean(key, best->find_limit(noise));
    const int since = find_beginning(*best, means);
    for (int i = since; i < count_; ++i) {
      const float old = left_[i], mean = means[best->keys[i]];
      if (mean == 0) continue;
      const Moments change = make_moments(left_[i] -= mean) - make_moments(old);
      for (const Groups& groups : groupings_) {
        if (i >= groups.since) groups.moments[groups.keys[i]] += change;
      }
    }
    dated |= !best->of_holidays();
    yearly |= best->grouping >= kDate;
    tables_.push_back({best->grouping, since ? first_ + since : INT64_MIN, std::move(means)});
    return true;
  }

  Calendar calendar_;
  int64_t first_;
  int count_;
  float seen_;

  Floats profile_;             // of each step that was learned from
  Floats by_date_;             // the profile of any other day, or the effects of weeks
  std::vector<Table> tables_;  // one for each round

  // The next series uses these again.
  Floats level_, left_;
  std::vector<Groups> groupings_;
  std::vector<Key> own_keys_[kGroupings];
  std::vector<Moments> moments_;
};

}  // namespace seqserve::calendar
