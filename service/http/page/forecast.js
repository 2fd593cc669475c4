// A forecaster's answer: the recent history, the median, its bands and its components.

import { chooser, html, legend, note, number } from "./dom.js";
import { historyOf, inOrder, shortTime } from "./history.js";
import { formatFor, plot } from "./plot.js";
import { table } from "./tables.js";
import { channels } from "./values.js";

export const QUANTILES = [0.1, 0.25, 0.75, 0.9]; // every model's own span these
const HEAD = ["Step", "10%", "25%", "Median", "75%", "90%"];
const HISTORY_HORIZONS = 4;
const LEAST_HISTORY = 72;

/** A small chart for each component that moves the forecast. */
function componentCharts(components, label) {
  const moves = ([, values]) => values.some(Boolean);
  const idle = components.filter((each) => !moves(each)).map(([name]) => name);
  const charts = components.filter(moves).map(([title, values]) => {
    const format = formatFor([values]);
    const describe = (step) => `${label(step)}: ${format(values[step])}`;
    const lines = [{ kind: "median", start: 0, values }];
    const chart = plot({ title, steps: values.length, label, describe, lines });
    return html("div", {}, html("h3", {}, title), chart);
  });
  return [
    note(`These add up to the median.${idle.length ? ` No effect: ${idle.join(", ")}.` : ""}`),
    html("div", { class: "components" }, charts),
  ];
}

/**
 * `paths` is [10%, 25%, median, 75%, 90%], each over the horizon. So are the values of
 * `components` and of the covariates in `future`, which are lists of [name, values].
 */
function channelView(name, history, times, paths, laterTimes, components, future) {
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
    const known = future.map(([key, values]) => ` · ${key} ${values[step - past.length] ?? "?"}`);
    return `${label(step)}: ${median} · 80% band ${low} to ${high}${known.join("")}`;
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
  const later = (ahead) => label(past.length + ahead);
  const rows = paths[0].map((_, ahead) => [
    later(ahead),
    ...cells(ahead),
    ...components.map(([, values]) => format(values[ahead])),
    ...future.map(([, values]) => String(values[ahead] ?? "")),
  ]);
  const head = [...HEAD, ...components.map(([part]) => `From ${part}`), ...future.map(([n]) => n)];
  return html(
    "div",
    { class: "stack" },
    legend({ history: "History", median: "Median", inner: "50% band", outer: "80% band" }),
    plot(chart),
    future.length > 0 && note(`Known ahead: ${future.map(([key]) => key).join(", ")}.`),
    components.length > 0 && componentCharts(components, later),
    html("details", {}, html("summary", {}, "As a table"), table(head, rows)),
  );
}

function showForecast(model, item, forecast) {
  const targets = model.contract.columns?.targets;
  const levels = QUANTILES.map((level) => forecast.quantiles[level]);
  levels.splice(2, 0, forecast.point);
  const paths = levels.map((level) => channels(level, targets));
  const names = [...paths[0].keys()];
  const history = historyOf(model, item, names);
  const view = (place) => {
    const name = names[place];
    const own = paths.map((path) => path.get(name));
    const components = Object.entries(forecast.components ?? {}).map(([part, values]) => [
      part,
      channels(values, targets).get(name),
    ]);
    const [times, future] = [item.timestamps, Object.entries(item.future ?? {})];
    return channelView(name, history.get(name), times, own, forecast.timestamps, components, future);
  };
  return [chooser("Channel", names, view)];
}

const firstChannel = ({ point }) => channels(point).values().next().value;
const sum = (values) => values.reduce((total, value) => total + value, 0);

export const FORECAST = {
  action: "Forecast",
  field: "forecasts",
  show: showForecast,
  columns: [
    { name: "From", value: ({ timestamps }) => timestamps?.[0], spell: shortTime },
    { name: "First step", value: (answer) => firstChannel(answer)[0], spell: number },
    { name: "Last step", value: (answer) => firstChannel(answer).at(-1), spell: number },
    { name: "Sum of medians", value: (answer) => sum(firstChannel(answer)), spell: number },
  ],
};
