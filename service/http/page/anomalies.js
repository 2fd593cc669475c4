// A series with its expected band, and the events where it left that band.

import { chooser, count, html, legend, note } from "./dom.js";
import { historyOf, inOrder, momentOf, shortTime } from "./history.js";
import { formatFor, plot } from "./plot.js";
import { browser } from "./tables.js";
import { channels } from "./values.js";

const spellScore = (score) => score.toFixed(6);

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
  const places = new Map(answer.timestamps.map((time, place) => [momentOf(time), place]));
  return order.map((step) => places.get(momentOf(times[step])));
}

/** An event's mark. `steps` has the chart's step for each of the answer's. */
function markOf({ kind, start, end }, steps) {
  const after = (place) => (steps[place - 1] ?? -1) + 1;
  // A gap may have no rows, so it is found from its neighbours.
  return kind === "missing"
    ? { kind: "gap", start: after(start), end: steps[end] ?? after(end), strength: 1 }
    : { kind: "event", start: steps[start], end: after(end), strength: 1 };
}

/** The highest score first and, of equal scores, the largest size. */
const rankEvents = (events) =>
  events.toSorted((a, b) => b.score - a.score || Math.abs(b.size) - Math.abs(a.size));

function eventColumns(several) {
  const spell = (value, event) => formatFor([[event.value, event.expected]])(value);
  const signed = (_, event) => `${event.size > 0 ? "+" : ""}${spell(event.size, event)}`;
  const end = (time, event) => shortTime(time) + (event.open ? " (open)" : "");
  return [
    { name: "Rank", value: (event) => String(event.rank) },
    { name: "From", value: (event) => event.start_time ?? event.start, spell: shortTime },
    several && { name: "Channel", value: (event) => event.name },
    { name: "Kind", value: (event) => event.kind },
    { name: "Size", value: ({ size }) => size && Math.abs(size), spell: signed },
    { name: "Value", value: (event) => event.value, spell },
    { name: "Expected", value: (event) => event.expected, spell },
    { name: "To", value: (event) => event.end_time ?? event.end - 1, spell: end },
    { name: "Score", value: (event) => event.score, spell: spellScore },
  ].filter(Boolean);
}

function showAnomalies(model, item, answer) {
  const { scores, timestamps } = answer;
  const targets = model.contract.columns?.targets;
  const [expected, low, high] = ["expected", "low", "high"].map((path) =>
    channels(answer[path], targets),
  );
  const names = [...expected.keys()];
  const history = historyOf(model, item, names);
  const order = inOrder(history.get(names[0]).length, item.timestamps);
  const places = answeredPlaces(order, item.timestamps, answer);
  const steps = places.flatMap((place, step) => (place === undefined ? [] : [step]));
  const label = (step) =>
    timestamps
      ? shortTime(timestamps[places[step]] ?? item.timestamps[order[step]])
      : `Step ${step}`;
  const events = rankEvents(answer.events).map((event, place) => ({
    ...event,
    rank: place + 1,
    name: typeof event.channel === "string" ? event.channel : names[event.channel ?? 0],
    mark: markOf(event, steps),
  }));

  const view = (name, cursor) => {
    const values = order.map((step) => history.get(name)[step]);
    const [usual, lowest, highest] = [expected, low, high].map((paths) =>
      places.map((answered) => paths.get(name)[answered] ?? null),
    );
    const format = formatFor([values]);
    const describe = (step) => {
      const score = scores[places[step]] ?? null;
      const seen = `${label(step)}: ${format(values[step])}`;
      if (score === null) return `${seen} · not scored`;
      return `${seen} · expected ${format(usual[step])} · score ${spellScore(score)}`;
    };
    return plot({
      title: `The anomalies of ${name}`,
      steps: values.length,
      cursor,
      label,
      describe,
      lines: [{ kind: "history", start: 0, values }],
      bands: bandsOf(lowest, highest),
      marks: events.filter((event) => event.name === name).map((event) => event.mark),
    });
  };
  const chart = html("div");
  const showChart = (start, cursor) => {
    const draw = (place) => view(names[place], cursor);
    chart.replaceChildren(chooser("Channel", names, draw, start));
  };
  showChart(events[0]?.name);

  const gaps = events.some(({ kind }) => kind === "missing") && { gap: "Missing" };
  const list = () =>
    browser({
      noun: "event",
      columns: eventColumns(names.length > 1),
      rows: events,
      groups: ({ kind }) => [kind],
      onChoose: (place) => showChart(events[place].name, events[place].mark.start),
    });
  return [
    html("p", { class: "verdict" }, html("strong", {}, count(events.length, "event"))),
    legend({ history: "Series", outer: "Expected band", event: "Event", ...gaps }),
    chart,
    events.length > 0 && [
      note("The least likely event is first. Its size is its value minus the expected one."),
      list(),
    ],
  ];
}

export const ANOMALIES = {
  action: "Find anomalies",
  field: "anomalies",
  show: showAnomalies,
  columns: () => [
    { name: "Events", value: ({ events }) => events.length },
    { name: "Top event", value: ({ events }) => rankEvents(events)[0]?.kind },
    { name: "Score", value: ({ events }) => rankEvents(events)[0]?.score, spell: spellScore },
  ],
  groups: ({ events }) => (events.length ? events.map(({ kind }) => kind) : ["no events"]),
};
