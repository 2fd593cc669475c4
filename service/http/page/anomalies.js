// A series with its expected band, and the events where it left that band.

import { chooser, html, legend, table } from "./dom.js";
import { historyOf, inOrder, shortTime } from "./history.js";
import { formatFor, plot } from "./plot.js";
import { channels } from "./values.js";

/** One band for each run of steps that have one. */
function bandsOf(low, high) {
  const bands = [];
  low.forEach((value, step) => {
    if (value === null) return;
    if (step === 0 || low[step - 1] === null) {
      bands.push({ kind: "outer", start: step, low: [], high: [] });
    }
    bands.at(-1).low.push(value);
    bands.at(-1).high.push(high[step]);
  });
  return bands;
}

/** For each of the item's steps in order of time, its place in the answer, if it has one. */
function answeredPlaces(order, times, answer) {
  if (order.length === answer.scores.length) return order.map((_, step) => step);
  // An item that was read from a table has a step for each missing row too. The answer has none.
  const moment = (time) => (typeof time === "number" ? time : Date.parse(time));
  const places = new Map(answer.timestamps.map((time, place) => [moment(time), place]));
  return order.map((step) => places.get(moment(times[step])));
}

export function showAnomalies(model, item, answer) {
  const { scores, flags, events, timestamps } = answer;
  const targets = model.contract.columns?.targets;
  const [expected, low, high] = ["expected", "low", "high"].map((path) =>
    channels(answer[path], targets),
  );
  const names = [...expected.keys()];
  const history = historyOf(model, item, names);
  const order = inOrder(history.get(names[0]).length, item.timestamps);
  const places = answeredPlaces(order, item.timestamps, answer);
  const label = (step) =>
    timestamps
      ? shortTime(timestamps[places[step]] ?? item.timestamps[order[step]])
      : `Step ${step}`;
  const marks = places.flatMap((place, step) =>
    flags[place] ? [{ kind: "event", start: step, end: step + 1, strength: 1 }] : [],
  );
  const view = (place) => {
    const name = names[place];
    const values = order.map((step) => history.get(name)[step]);
    const [usual, lowest, highest] = [expected, low, high].map((paths) =>
      places.map((answered) => paths.get(name)[answered] ?? null),
    );
    const format = formatFor([values]);
    const describe = (step) => {
      const score = scores[places[step]] ?? null;
      const seen = `${label(step)}: ${format(values[step])}`;
      if (score === null) return `${seen} · not scored`;
      return `${seen} · expected ${format(usual[step])} · score ${score.toFixed(6)}`;
    };
    const lines = [{ kind: "history", start: 0, values }];
    const bands = bandsOf(lowest, highest);
    const title = `The anomalies of ${name}`;
    return plot({ title, steps: values.length, label, describe, lines, bands, marks });
  };
  const format = formatFor([events.flatMap((event) => [event.value, event.expected])]);
  const rows = events.map((event) => [
    shortTime(event.start_time ?? event.start),
    shortTime(event.end_time ?? event.end - 1) + (event.open ? " (open)" : ""),
    event.kind,
    format(event.value),
    format(event.expected),
    event.score.toFixed(6),
    ...(names.length > 1 ? [names[event.channel] ?? String(event.channel)] : []),
  ]);
  const head = ["From", "To", "Kind", "Value", "Expected", "Score"];
  if (names.length > 1) head.push("Channel");
  const count = `${events.length || "No"} event${events.length === 1 ? "" : "s"}`;
  return [
    html("p", { class: "verdict" }, html("strong", {}, count)),
    legend({ history: "Series", outer: "Expected band", event: "Event" }),
    chooser("Channel", names, view),
    events.length > 0 && table(head, rows),
  ];
}
