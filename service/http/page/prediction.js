// The answers of classifiers, regressors, taggers and embedders, and the item that each is for.

import { chooser, html, legend, note, table } from "./dom.js";
import { forPage } from "./messages.js";
import { formatFor, plot } from "./plot.js";
import { channels, valuesOf } from "./values.js";

const SHOWN_CLASSES = 6;
const FAINT_SCORE = 0.5; // log-odds; spans are shaded in full only if one of them reaches this

function percent(share) {
  if (share > 0.999) return ">99.9%";
  return share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });

const counted = ({ length }) => `${length} ${length === 1 ? "entity" : "entities"}`;

function labelOf({ label, labels }) {
  return labels ? labels.join(", ") || "No label" : (label ?? "Not sure");
}

/** A few words on an answer, for a menu. */
export function headline(answer) {
  if (answer.error) return "failed";
  if (answer.probabilities) return `${labelOf(answer)}, ${percent(answer.confidence)}`;
  if (answer.events) return `${answer.events.length} event(s)`;
  if (answer.entities) return counted(answer.entities);
  return answer.value === undefined ? "" : number(answer.value);
}

const verdict = (main, rest) =>
  html("p", { class: "verdict" }, html("strong", {}, main), " ", rest);

function novelty({ novelty: share }) {
  const usual = `More unusual than ${Math.round(100 * share)}% of the validation items.`;
  return share !== undefined && share !== null && note(usual);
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
    const title = span.label ?? effect(span);
    const mark = html("mark", { class: span.kind, title }, part(start, span.end));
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
  if (!explain) {
    show([], "");
    return box;
  }
  show([], note("Finding what the answer rests on…"));
  explain(item).then(
    (importance) =>
      show(
        marksOf(importance),
        legend({ supports: `Supports ${label}`, opposes: "Counts against it" }),
      ),
    ({ name, message }) =>
      name === "AbortError" || show([], note(`No explanation: ${forPage(message)}`)),
  );
  return box;
}

export function showPrediction(model, item, prediction, explain) {
  const { confidence, segments } = prediction;
  const row = (each) => [
    String(each.start_time ?? each.start),
    String(each.end_time ?? each.end),
    labelOf(each),
    percent(each.confidence),
  ];
  return [
    verdict(labelOf(prediction), percent(confidence)),
    ...probabilities(prediction),
    novelty(prediction),
    segments && table(["From", "To", "Label", "Confidence"], segments.map(row)),
    evidence(model, item, prediction.label, !segments && explain),
  ];
}

export function showEstimate(model, item, estimate) {
  const { value, interval } = estimate;
  const range = interval ? `90% interval ${interval.map(number).join(" to ")}` : "";
  return [verdict(number(value), range), novelty(estimate), evidence(model, item)];
}

export function showEntities(_model, item, { entities }) {
  const marks = entities.map((each) => ({ ...each, kind: "supports", strength: each.confidence }));
  const row = ({ text, label, confidence }) => [text, label, percent(confidence)];
  return [
    verdict(counted(entities)),
    passage(item, marks),
    entities.length > 0 && table(["Text", "Label", "Confidence"], entities.map(row)),
  ];
}

export function showEmbedding(_model, _item, { vector: values }) {
  const describe = (step) => `Dimension ${step}: ${number(values[step])}`;
  const lines = [{ kind: "history", start: 0, values }];
  return [
    verdict(`${values.length} dimensions`),
    plot({ title: "The embedding", steps: values.length, label: String, describe, lines }),
  ];
}
