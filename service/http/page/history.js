// What the charts of forecasts and of anomalies share: an item's channels, and its times.

import { channels, valuesOf } from "./values.js";

export const shortTime = (time) => String(time).replace(/T(\d\d:\d\d)(:00(?![.\d]))?/, " $1");

/** The steps in the order of their times, as the service reads them. */
export function inOrder(steps, times) {
  const places = Array.from({ length: steps }, (_, place) => place);
  const moments = times?.map((time) => (typeof time === "number" ? time : Date.parse(time)));
  return moments?.every(Number.isFinite) ? places.sort((a, b) => moments[a] - moments[b]) : places;
}

/** An item's channels by name. `answered` has the names of those that the answer has. */
export function historyOf(model, item, answered) {
  // Unnamed values hold the model's channels, or just the targets where a table was read.
  const values = valuesOf(item);
  const onlyTargets = (values[0]?.length ?? 1) === answered.length;
  return channels(values, onlyTargets ? answered : model.contract.columns?.channels);
}
