// What the charts of forecasts and of anomalies share: an item's channels, and its times.

import { channels, valuesOf } from "./values.js";

const UNIX_SECONDS = [3e8, 4.2e9]; // 1979 to 2103; no series counts this many steps
const UNIX_UNITS = [1, 1e3, 1e6, 1e9]; // in a second

/** Spells a time for a person. A Unix time becomes its date in UTC. */
export function shortTime(time) {
  const [first, last] = UNIX_SECONDS;
  const isUnix = (unit) => typeof time === "number" && time >= first * unit && time < last * unit;
  const unit = UNIX_UNITS.find(isUnix);
  const text = unit ? new Date((time / unit) * 1e3).toISOString() : String(time);
  const short = text.replace(".000Z", "Z").replace(/T(\d\d:\d\d)(:00(?![.\d]))?/, " $1");
  return short.replace(/Z$/, " UTC");
}

/** A time as a number. One without an offset is read as UTC, whatever the browser's zone. */
export const momentOf = (time) =>
  typeof time === "number" ? time : Date.parse(/[T ][\d:.]+$/.test(time) ? `${time}Z` : time);

/** The steps in the order of their times, as the service reads them. */
export function inOrder(steps, times) {
  const places = Array.from({ length: steps }, (_, place) => place);
  const moments = times?.map(momentOf);
  return moments?.every(Number.isFinite) ? places.sort((a, b) => moments[a] - moments[b]) : places;
}

/** An item's channels by name. `answered` has the names of those that the answer has. */
export function historyOf(model, item, answered) {
  // Unnamed values hold the model's channels, or just the targets where a table was read.
  const values = valuesOf(item);
  const onlyTargets = (values[0]?.length ?? 1) === answered.length;
  return channels(values, onlyTargets ? answered : model.contract.columns?.channels);
}
