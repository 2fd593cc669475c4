// A classifier's answer: the probabilities, and the item with its important parts marked.

import { chooser, html, legend, note } from "./dom.js";
import { formatFor, plot } from "./plot.js";
import { channels, valuesOf } from "./values.js";

const SHOWN_CLASSES = 6;
const FAINT_SCORE = 0.5; // log-odds; spans are shaded in full only if one of them reaches this

export function percent(share) {
  if (share > 0.999) return ">99.9%";
  return share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

function probabilities(prediction) {
  // JavaScript reorders keys that look like numbers.
  const ranked = Object.entries(prediction.probabilities).sort((a, b) => b[1] - a[1]);
  const rows = ranked.slice(0, SHOWN_CLASSES).map(([label, share]) => {
    const bar = html("span");
    bar.style.width = `${100 * share}%`;
    const track = html("span", { class: "track" }, bar);
    return [html("span", {}, label), track, html("span", {}, percent(share))];
  });
  const others = ranked.length - rows.length;
  return [html("div", { class: "probabilities" }, rows), others && note(`and ${others} more`)];
}

function marksOf(importance) {
  const full = Math.max(FAINT_SCORE, ...importance.map(({ score }) => Math.abs(score)));
  return importance.map((span) => ({
    ...span,
    kind: span.score >= 0 ? "supports" : "opposes",
    strength: Math.abs(span.score) / full,
  }));
}

const effect = ({ score }) => `importance ${score.toFixed(2)}`;

function passage(item, marks) {
  const characters = Array.from(item.text ?? item); // spans count code points, not UTF-16 units
  const part = (start, end) => characters.slice(start, end).join("");
  let done = 0;
  const parts = marks.map((span) => {
    const start = Math.max(done, span.start);
    const mark = html("mark", { class: span.kind, title: effect(span) }, part(start, span.end));
    mark.style.setProperty("--strength", span.strength);
    const before = part(done, start);
    done = span.end;
    return [before, mark];
  });
  return html("p", { class: "passage", tabindex: 0, dir: "auto" }, parts, part(done));
}

function series(item, marks, names) {
  const all = [...channels(valuesOf(item), names)];
  return chooser(
    "Channel",
    all.map(([name]) => name),
    (place) => {
      const [name, values] = all[place];
      const format = formatFor([values]);
      const describe = (step) => {
        const mark = marks.find(({ start, end }) => start <= step && step < end);
        return `Step ${step}: ${format(values[step])}${mark ? ` · ${effect(mark)}` : ""}`;
      };
      const lines = [{ kind: "history", start: 0, values }];
      return plot({ title: name, steps: values.length, label: String, describe, lines, marks });
    },
  );
}

/** `explain(item)` asks the service for the item's importance, which takes a second request. */
function evidence(model, item, label, explain) {
  if (model.field === "images") {
    const source = `data:;base64,${item.image ?? item}`;
    return html("img", { class: "picture", src: source, alt: "The picture that was classified" });
  }
  const box = html("div", { class: "stack" });
  const show = (marks, caption) =>
    box.replaceChildren(
      model.field === "texts" ? passage(item, marks) : series(item, marks, model.contract.channels),
      caption,
    );
  show([], note("Finding what the answer rests on…"));
  explain(item).then(
    (importance) =>
      show(
        marksOf(importance),
        legend({ supports: `Supports ${label}`, opposes: "Counts against it" }),
      ),
    (error) => error.name === "AbortError" || show([], note(`No explanation: ${error.message}`)),
  );
  return box;
}

export function showPrediction(model, item, prediction, explain) {
  const { label, confidence } = prediction;
  return [
    html("p", { class: "verdict" }, html("strong", {}, label), " ", percent(confidence)),
    ...probabilities(prediction),
    evidence(model, item, label, explain),
  ];
}
