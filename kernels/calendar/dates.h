// The ways to sort days into groups. They depend on the dates alone, so they are tabulated once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace seqserve::calendar {

constexpr double kYear = 365.25;
constexpr int kYears = 6;        // effects are learned from so many at most
constexpr int kDates = 366;      // in a leap year
constexpr int kCycle = 146'097;  // days after which dates and weekdays repeat

// A day has a key in each grouping. Key 0 stands for no group.
enum Grouping {
  kTurnOfMonth,  // for weeks; the next five are days of the month
  kDay,
  kDaysLeft,
  kWorkday,
  kWorkdaysLeft,
  kWeekdayOfMonth,
  kDate,  // this and all later ones come once a year
  kDateOrWeekend,
  kFromMonday,
  kFromThursday,
  kNearHoliday,  // this and the next two need a country, and are not tabulated
  kHoliday,
  kHolidayOrWeekend,
  kGroupings
};
constexpr int kKeys[kNearHoliday] = {4, 32, 32, 24, 24, 36, 367, 734, 421, 421};

using Key = uint16_t;

inline int64_t divide_down(int64_t x, int64_t by) { return x / by - (x % by < 0); }
inline int64_t wrap(int64_t x, int64_t by) { return x - divide_down(x, by) * by; }

class Dates {
 public:
  static const Dates& get() {
    static const Dates dates;
    return dates;
  }

  // The keys from a day since 1970 on. They go on for longer than `kYears`.
  const Key* find_keys(int grouping, int64_t day) const {
    return &keys_[grouping * kDays + wrap(day, kCycle)];
  }

 private:
  static constexpr int kDays = kCycle + (kYears + 1) * kDates;

  Dates() : keys_(kNearHoliday * kDays) {
    constexpr int kLengths[] = {31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
    // The month's first, second or later Monday and Thursday, as for Black Friday, and the days
    // since. 1 January 1970 is a Thursday, three days after December's fifth Monday.
    int from_monday = 7 * (5 * 11 + 4) + 3, from_thursday = 0, at = 0;
    for (int year = 1970; at < kDays; ++year) {
      const bool leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
      for (int month = 0, date = 1; month < 12; date += kLengths[month++]) {
        const int length = kLengths[month] - (month == 1 && !leap);
        int worked = 0, workdays = 0;
        for (int day = 0; day < length; ++day) workdays += (at + day + 3) % 7 < 5;
        for (int day = 0; day < length && at < kDays; ++day, ++at) {
          const int weekday = (at + 3) % 7, works = weekday < 5;
          const int week = 1 + 7 * (5 * month + day / 7);
          from_monday = weekday == 0 ? week : from_monday + 1;
          from_thursday = weekday == 3 ? week : from_thursday + 1;
          const auto set = [&](Grouping grouping, int key) { keys_[grouping * kDays + at] = key; };
          set(kTurnOfMonth, (day < 7) + 2 * (length - day <= 7));
          set(kDay, 1 + day);
          set(kDaysLeft, length - day);
          set(kWorkday, works * (1 + worked));
          set(kWorkdaysLeft, works * (workdays - worked));
          set(kWeekdayOfMonth, 1 + weekday + 7 * (day / 7));
          set(kDate, date + day);
          set(kDateOrWeekend, 2 * (date + day) + !works);
          set(kFromMonday, from_monday);
          set(kFromThursday, from_thursday);
          worked += works;
        }
      }
    }
  }

  std::vector<Key> keys_;
};

// A country's keys, [its three groupings, days]. No other day is near a holiday.
struct Holidays {
  const Key* keys;
  int64_t first, days;
  const int64_t* sizes;  // of each grouping: one more than its largest key
};

// The keys of one series, whose steps are days or weeks.
struct Calendar {
  int step;  // in days
  Holidays holidays;

  int count_keys(int grouping) const {
    return grouping < kNearHoliday ? kKeys[grouping] : holidays.sizes[grouping - kNearHoliday];
  }

  // Gives the keys of so many steps from a day on, or null if no table has them side by side.
  const Key* find_keys(int grouping, int64_t day, int steps) const {
    if (step > 1 && steps > 1) return nullptr;
    if (grouping < kNearHoliday) return Dates::get().find_keys(grouping, day);
    const int64_t place = day - holidays.first;
    if (place < 0 || place + steps > holidays.days) return nullptr;
    return holidays.keys + (grouping - kNearHoliday) * holidays.days + place;
  }

  Key find_key(int grouping, int64_t day) const {
    const Key* key = find_keys(grouping, day, 1);
    return key ? *key : 0;
  }
};

}  // namespace seqserve::calendar
