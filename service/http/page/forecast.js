// A forecaster's answer: the recent history, the median, its bands and its components.

import { chooser, html, legend, note, number } from "./dom.js";
import { historyOf, inOrder, shortTime } from "./history.js";
import { formatFor, plot } from "./plot.js";
import { table } from "./tables.js";
import { channels } from "./values.js";

export const QUANTILES = [0.1, 0.25, 0.75, 0.9]; // every model's own span these
const HEAD = ["10%", "25%", "Median", "75%", "90%"];
const HISTORY_HORIZONS = 4;
const LEAST_HISTORY = 72;
const LISTED_CHANNELS = 12; // in the table of all answers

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

/** A table with a row for each step or period, which `label` names. */
function forecastTable(title, label, format, paths, components, future = []) {
  const numbers = [...paths, ...components.map(([, values]) => values)];
  const rows = paths[0].map((_, ahead) => [
    label(ahead),
    ...numbers.map((values) => format(values[ahead])),
    ...future.map(([, values]) => String(values[ahead] ?? "")),
  ]);
  const names = [...components.map(([part]) => `From ${part}`), ...future.map(([name]) => name)];
  return table([title, ...HEAD, ...names], rows);
}

/** Sums over periods are listed, since they do not continue the line of the history's steps. */
function periodsView(paths, times, components) {
  const label = (ahead) => shortTime(times[ahead]);
  return html(
    "div",
    { class: "stack periods" },
    note("Each row is the sum over a whole period. The first includes the steps already known."),
    forecastTable("Period from", label, formatFor(paths), paths, components),
  );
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
  const steps = forecastTable("Step", later, format, paths, components, future);
  return html(
    "div",
    { class: "stack" },
    legend({ history: "History", median: "Median", inner: "50% band", outer: "80% band" }),
    plot(chart),
    future.length > 0 && note(`Known ahead: ${future.map(([key]) => key).join(", ")}.`),
    components.length > 0 && componentCharts(components, later),
    html("details", {}, html("summary", {}, "As a table"), steps),
  );
}

function showForecast(model, item, forecast, { per }) {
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
    if (per) return periodsView(own, forecast.timestamps, components);
    const [times, future] = [item.timestamps, Object.entries(item.future ?? {})];
    return channelView(name, history.get(name), times, own, forecast.timestamps, components, future);
  };
  return [chooser("Channel", names, view)];
}

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Three figures for a forecast of one channel, or the sum of each of several, by its name. */
function forecastColumns(model, sample) {
  const medians = ({ point }) => channels(point, model.contract.columns?.targets);
  const column = (name, channel, figure) => ({
    name,
    value: (answer) => {
      const path = medians(answer).get(channel);
      return path && figure(path);
    },
    spell: number,
  });
  const names = [...medians(sample).keys()].slice(0, LISTED_CHANNELS);
  const from = { name: "From", value: ({ timestamps }) => timestamps?.[0], spell: shortTime };
  if (names.length > 1) return [from, ...names.map((name) => column(`Sum of ${name}`, name, sum))];
  return [
    from,
    column("First step", names[0], (path) => path[0]),
    column("Last step", names[0], (path) => path.at(-1)),
    column("Sum of medians", names[0], sum),
  ];
}

export const FORECAST = {
  action: "Forecast",
  field: "forecasts",
  show: showForecast,
  columns: forecastColumns,
};
