// A line chart that is redrawn at the size of its box, and read with a pointer or the arrow keys.

import { html, svg } from "./dom.js";

const CHARACTER = 7; // pixels, about
const HINT = "Point at the chart, or use the arrow keys, to read a value.";
const READOUT_DIGITS = 4; // however small a value is beside the largest
const TOP = 8;
const BOTTOM = 22;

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
    const plain = size < 1e12 && size > 1e-6;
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

function draw(chart, width, height) {
  const { steps, label, lines, bands = [], marks = [], origin } = chart;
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

  const room = CHARACTER * label(steps - 1).length;
  const stride = Math.ceil(roundStep((steps * (room + 16)) / (width - left)));
  const labelled = [];
  for (let step = (origin ?? 0) % stride; step < steps; step += stride) {
    if (x(step) > room / 2 && x(step) < width - room / 2) labelled.push(step);
  }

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
    labelled.map((step) =>
      svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, label(step)),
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
 */
export function plot(chart) {
  const box = html("div", { class: "plot", role: "group", tabindex: 0, "aria-label": chart.title });
  const readout = html("p", { class: "readout quiet", "aria-live": "polite" }, HINT);
  let drawn;
  let current = chart.origin ?? -1;

  function moveTo(step) {
    current = Math.max(0, Math.min(chart.steps - 1, step));
    drawn.pointAt(current);
    readout.textContent = chart.describe(current);
  }

  const observer = new ResizeObserver(() => {
    if (!box.isConnected) return observer.disconnect();
    if (!box.clientWidth) return;
    drawn = draw(chart, box.clientWidth, box.clientHeight);
    box.replaceChildren(drawn.picture);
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
