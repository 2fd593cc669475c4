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

export function showAnomalies(model, item, answer) {
  const { scores, flags, events, timestamps } = answer;
  const targets = model.contract.columns?.targets;
  const [expected, low, high] = ["expected", "low", "high"].map((path) =>
    channels(answer[path], targets),
  );
  const names = [...expected.keys()];
  const history = historyOf(model, item, names);
  const order = inOrder(scores.length, item.timestamps);
  const label = (step) => (timestamps ? shortTime(timestamps[order[step]]) : `Step ${step}`);
  const marks = order.flatMap((place, step) =>
    flags[place] ? [{ kind: "event", start: step, end: step + 1, strength: 1 }] : [],
  );
  const view = (place) => {
    const name = names[place];
    const [values, usual, lowest, highest] = [history, expected, low, high].map((paths) =>
      order.map((step) => paths.get(name)[step]),
    );
    const format = formatFor([values]);
    const describe = (step) => {
      const score = scores[order[step]];
      const seen = `${label(step)}: ${format(values[step])}`;
      if (score === null) return `${seen} · not scored`;
      return `${seen} · expected ${format(usual[step])} · score ${score.toFixed(4)}`;
    };
    const lines = [{ kind: "history", start: 0, values }];
    const bands = bandsOf(lowest, highest);
    const title = `The anomalies of ${name}`;
    return plot({ title, steps: values.length, label, describe, lines, bands, marks });
  };
  const rows = events.map((event) => [
    shortTime(event.start_time ?? event.start),
    shortTime(event.end_time ?? event.end - 1),
    event.score.toFixed(4),
    ...(names.length > 1 ? [names[event.channel] ?? String(event.channel)] : []),
  ]);
  const head = ["From", "To", "Score", ...(names.length > 1 ? ["Channel"] : [])];
  const count = `${events.length || "No"} event${events.length === 1 ? "" : "s"}`;
  return [
    html("p", { class: "verdict" }, html("strong", {}, count)),
    legend({ history: "Series", outer: "Expected band", event: "Event" }),
    chooser("Channel", names, view),
    events.length > 0 && table(head, rows),
  ];
}
