// A line chart that is redrawn at the size of its box, and read with a pointer or the arrow keys.

import { html, svg } from "./dom.js";

const CHARACTER = 7; // pixels, about
const HINT = "Point at the chart, or use the arrow keys, to read a value.";
const READOUT_DIGITS = 4; // however small a value is beside the largest
const TOP = 8;
const BOTTOM = 22;
const TICK_GAP = 14; // pixels between the labels of the time axis
const FEWEST_TICKS = 4;
const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
// For years, months, days, hours, minutes and seconds: how much of a time names one, and its label.
const monthOf = (time) => MONTHS[time.slice(5, 7) - 1];
const dayOf = (time) => `${monthOf(time)} ${Number(time.slice(8, 10))}`;
const clockOf = (time) => (time.slice(11, 16) === "00:00" ? dayOf(time) : time.slice(11, 16));
const CALENDAR_UNITS = [
  [4, (time) => time.slice(0, 4)],
  [7, (time) => `${monthOf(time)} ${time.slice(0, 4)}`],
  [10, dayOf],
  [13, clockOf],
  [16, clockOf],
  [19, (time) => time.match(/\d\d:\d\d(:\d\d)?/)?.[0] ?? dayOf(time)],
];

/** The smallest of 1, 2 or 5 times a power of ten that is at least `rough`. */
function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
}

function extent(arrays) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of arrays.flat()) {
    if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  if (low > high) return [0, 1];
  const flat = high - low <= Math.abs(high) * 1e-12;
  const margin = 0.05 * (flat ? Math.abs(high) : high - low) || 1;
  return [low - margin, high + margin];
}

/** Writes numbers with `least` digits, or enough to tell apart those that differ by `step`. */
function numberFormat(step, least = 0) {
  return (value) => {
    if (value === null) return "missing";
    const size = Math.abs(value);
    const digits = Math.floor(Math.log10(size)) - Math.floor(Math.log10(step)) + 1;
    if (!size || (digits < 1 && !least)) return "0";
    const plain = size < 1e15 && size > 1e-6;
    return value.toLocaleString("en", {
      maximumSignificantDigits: Math.min(Math.max(digits, least), 16),
      notation: plain ? "standard" : "scientific",
    });
  };
}

export function formatFor(arrays) {
  const [low, high] = extent(arrays);
  return numberFormat((high - low) / 1000, READOUT_DIGITS);
}

/** Keeps only the extremes of steps that share a pixel. A missing value breaks the line. */
function linePath({ start, values }, x, y) {
  const stride = Math.max(1, Math.floor(1 / (x(1) - x(0))));
  let [path, drawing] = ["", false];
  for (let step = 0; step < values.length; step += stride) {
    const known = values.slice(step, step + stride).filter((value) => value !== null);
    if (known.length) {
      const [at, low, high] = [x(start + step), y(Math.min(...known)), y(Math.max(...known))];
      path += `${drawing ? "L" : "M"}${at} ${low}V${high}`;
    }
    drawing = known.length > 0;
  }
  return path;
}

function bandPath({ start, low, high }, x, y) {
  const points = (values) => values.map((value, step) => `${x(start + step)} ${y(value)}`);
  return `M${[...points(high), ...points(low).reverse()].join("L")}Z`;
}

/** `[step, text]` where a year, a day or an hour begins: the largest unit that has several. */
function findCalendarTicks({ steps, label }) {
  if (!/^\d{4}-\d\d-\d\d/.test(label(steps - 1))) return undefined;
  const times = Array.from({ length: steps }, (_, step) => label(step));
  let best = [[0, times[0].slice(0, 10)]];
  for (const [size, spell] of CALENDAR_UNITS) {
    const begins = (time, step) => step > 0 && !times[step - 1].startsWith(time.slice(0, size));
    const ticks = times.flatMap((time, step) => (begins(time, step) ? [[step, spell(time)]] : []));
    if (ticks.length > best.length) best = ticks;
    if (best.length >= FEWEST_TICKS) break;
  }
  return best;
}

/** `[step, text]` at round numbers of steps from the origin. */
function findCountedTicks({ steps, label, origin = 0 }, width) {
  const room = CHARACTER * label(steps - 1).length + TICK_GAP;
  const [ticks, stride] = [[], Math.ceil(roundStep((steps * room) / width))];
  for (let step = origin % stride; step < steps; step += stride) ticks.push([step, label(step)]);
  return ticks;
}

/** Keeps the ticks whose labels fit in the chart, and beside each other. */
function thinTicks(ticks, x, width) {
  const room = CHARACTER * ticks.reduce((most, [, text]) => Math.max(most, text.length), 0);
  let free = room / 2;
  return ticks.filter(([step]) => {
    const fits = x(step) >= free && x(step) <= width - room / 2;
    if (fits) free = x(step) + room + TICK_GAP;
    return fits;
  });
}

function draw(chart, calendarTicks, width, height) {
  const { steps, lines, bands = [], marks = [], origin } = chart;
  const edges = bands.flatMap((band) => [band.low, band.high]);
  const [low, high] = extent([...lines.map((line) => line.values), ...edges]);
  const rise = roundStep(high / 6 - low / 6);
  const levels = Array.from({ length: 7 }, (_, n) => (Math.ceil(low / rise) + n) * rise);
  const ticks = levels.filter((level) => level <= high);
  const tickLabels = ticks.map(numberFormat(rise));
  const left = CHARACTER * Math.max(...tickLabels.map((text) => text.length)) + 8;
  const floor = height - BOTTOM;
  const x = (step) => left + ((step + 0.5) / steps) * (width - left);
  const y = (value) => floor - ((value - low) / (high - low)) * (floor - TOP);
  const upright = (kind, at) => svg("line", { class: kind, x1: at, x2: at, y1: TOP, y2: floor });

  const labelled = thinTicks(calendarTicks ?? findCountedTicks(chart, width - left), x, width);

  const cursor = upright("cursor", 0);
  const picture = svg(
    "svg",
    { "aria-hidden": true },
    marks.map(({ start, end, kind, strength }) => {
      const wide = Math.max(2, x(end) - x(start)); // one step of a long series still shows
      const box = { x: x(start - 0.5), width: wide, y: TOP, height: floor - TOP };
      return svg("rect", { ...box, class: kind, opacity: 0.55 * strength });
    }),
    ticks.map((tick, place) => [
      svg("line", { class: "grid", x1: left, x2: width, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, tickLabels[place]),
    ]),
    labelled.map(([step, text]) =>
      svg("text", { class: "time", x: x(step), y: height - 5, "text-anchor": "middle" }, text),
    ),
    bands.map((band) => svg("path", { class: `band ${band.kind}`, d: bandPath(band, x, y) })),
    origin !== undefined && upright("origin", x(origin)),
    lines.map((line) => svg("path", { class: `line ${line.kind}`, d: linePath(line, x, y) })),
  );
  return {
    picture,
    stepAt: (pixel) => Math.floor(((pixel - left) / (width - left)) * steps),
    pointAt(step) {
      for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(step));
      picture.append(cursor);
    },
  };
}

/**
 * `chart` has a `title`, a count of `steps`, `label(step)` for the axis and `describe(step)`.
 * Its `lines`, `bands` and `marks` each have a `kind` (a CSS class) and the step where they `start`.
 * `cursor` is a step to point at from the start.
 */
export function plot(chart) {
  const box = html("div", { class: "plot", role: "group", tabindex: 0, "aria-label": chart.title });
  const readout = html("p", { class: "readout quiet", "aria-live": "polite" }, HINT);
  const calendarTicks = findCalendarTicks(chart);
  let drawn;
  let current = chart.cursor ?? chart.origin ?? -1;

  function moveTo(step) {
    current = Math.max(0, Math.min(chart.steps - 1, step));
    drawn.pointAt(current);
    readout.textContent = chart.describe(current);
  }

  const observer = new ResizeObserver(() => {
    if (!box.isConnected) return observer.disconnect();
    if (!box.clientWidth) return;
    drawn = draw(chart, calendarTicks, box.clientWidth, box.clientHeight);
    box.replaceChildren(drawn.picture);
    if (chart.cursor !== undefined) moveTo(current);
  });
  observer.observe(box);

  box.onpointermove = box.onpointerdown = (event) =>
    moveTo(drawn.stepAt(event.clientX - box.getBoundingClientRect().left));
  box.onkeydown = (event) => {
    const step = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: Infinity }[
      event.key
    ];
    if (step === undefined) return;
    event.preventDefault();
    moveTo(step);
  };
  return html("div", {}, box, readout);
}
