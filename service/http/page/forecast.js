// A forecaster's answer: the recent history, the median and its bands, and the same as a table.

import { chooser, html, legend, table } from "./dom.js";
import { historyOf, inOrder, shortTime } from "./history.js";
import { formatFor, plot } from "./plot.js";
import { channels } from "./values.js";

export const QUANTILES = [0.1, 0.25, 0.75, 0.9]; // every model's own span these
const HEAD = ["Step", "10%", "25%", "Median", "75%", "90%"];
const HISTORY_HORIZONS = 4;
const LEAST_HISTORY = 72;

/** `paths` is [10%, 25%, median, 75%, 90%], each over the horizon. */
function channelView(name, history, times, paths, laterTimes) {
  const horizon = paths[0].length;
  const recent = inOrder(history.length, times).slice(
    -Math.max(LEAST_HISTORY, HISTORY_HORIZONS * horizon),
  );
  const past = recent.map((step) => history[step]);
  const origin = past.length - 1;
  const format = formatFor([past, ...paths]);
  const label = (step) => {
    const time = step > origin ? laterTimes?.[step - past.length] : times?.[recent[step]];
    return time === undefined ? `${step > origin ? "+" : ""}${step - origin}` : shortTime(time);
  };
  const cells = (ahead) => paths.map((path) => format(path[ahead]));
  const describe = (step) => {
    if (step <= origin) return `${label(step)}: ${format(past[step])}`;
    const [low, , median, , high] = cells(step - past.length);
    return `${label(step)}: ${median} · 80% band ${low} to ${high}`;
  };
  // Each path starts from the last value, so that even one step ahead shows as a band.
  const [lowest, low, median, high, highest] = paths.map((path) => [
    past[origin] ?? path[0],
    ...path,
  ]);
  const chart = {
    title: `The forecast of ${name}`,
    steps: past.length + horizon,
    origin,
    label,
    describe,
    lines: [
      { kind: "history", start: 0, values: past },
      { kind: "median", start: origin, values: median },
    ],
    bands: [
      { kind: "outer", start: origin, low: lowest, high: highest },
      { kind: "inner", start: origin, low, high },
    ],
  };
  const rows = paths[0].map((_, ahead) => [label(past.length + ahead), ...cells(ahead)]);
  return html(
    "div",
    { class: "stack" },
    legend({ history: "History", median: "Median", inner: "50% band", outer: "80% band" }),
    plot(chart),
    html("details", {}, html("summary", {}, "As a table"), table(HEAD, rows)),
  );
}

export function showForecast(model, item, forecast) {
  const targets = model.contract.columns?.targets;
  const levels = QUANTILES.map((level) => forecast.quantiles[level]);
  levels.splice(2, 0, forecast.point);
  const paths = levels.map((level) => channels(level, targets));
  const names = [...paths[0].keys()];
  const history = historyOf(model, item, names);
  const view = (place) => {
    const name = names[place];
    const own = paths.map((path) => path.get(name));
    return channelView(name, history.get(name), item.timestamps, own, forecast.timestamps);
  };
  return [chooser("Channel", names, view)];
}
