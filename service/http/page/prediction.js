// The answers of classifiers, regressors, taggers and embedders, and the item that each is for.

import { chooser, count, html, legend, note, number } from "./dom.js";
import { shortTime } from "./history.js";
import { forPage } from "./messages.js";
import { formatFor, plot } from "./plot.js";
import { table } from "./tables.js";
import { channels, valuesOf } from "./values.js";

const SHOWN_CLASSES = 6;
const FAINT_SCORE = 0.5; // log-odds; spans are shaded in full only if one of them reaches this

const EXCERPT = 80; // characters of a segment

/** Near 100%, it has the digits that tell one sure answer from another. */
function percent(share) {
  if (share < 0.001) return "<0.1%";
  if (share > 0.999999) return ">99.9999%";
  return `${(100 * share).toFixed(Math.max(1, Math.ceil(-Math.log10(1 - share)) - 1))}%`;
}

export const textOf = (item) => item?.text ?? item;

/** A blank text has no label, and an item of a multi-label model any number of them. */
const labelsOf = ({ label, labels = label === null ? [] : [label] }) =>
  labels.length ? labels : ["No label"];

const labelOf = (answer) => labelsOf(answer).join(", ");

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
  const characters = Array.from(textOf(item)); // spans count code points, not UTF-16 units
  const part = (start, end) => characters.slice(start, end).join("");
  let done = 0;
  const parts = marks.map((span) => {
    const start = Math.max(done, span.start);
    const title = span.label ?? effect(span);
    const mark = html("mark", { class: span.kind, title }, part(start, span.end));
    if (span.label) mark.dataset.label = span.label;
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

/** `explain()` asks the service for the item's importance, which takes a second request. */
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
  explain().then(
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

/** A row for each run of one label. Those of a text show how they begin. */
function segmentTable(model, item, segments) {
  const isText = model.field === "texts";
  const texts = isText && { text: Array.from(textOf(item)), pair: Array.from(item.pair ?? "") };
  const excerpt = ({ start, end, field }) =>
    texts[field ?? "text"].slice(start, Math.min(end, start + EXCERPT)).join("");
  const row = (each) => [
    shortTime(each.start_time ?? each.start),
    shortTime(each.end_time ?? each.end),
    labelOf(each),
    percent(each.confidence),
    ...(isText ? [excerpt(each)] : []),
  ];
  const head = ["From", "To", "Label", "Confidence", ...(isText ? ["Begins"] : [])];
  return table(head, segments.map(row));
}

function showPrediction(model, item, prediction, { explain }) {
  const { label, labels, confidence, segments } = prediction;
  if (label === null && !labels) return [verdict(labelOf(prediction))];
  return [
    verdict(labelOf(prediction), label !== null && percent(confidence)),
    ...probabilities(prediction),
    novelty(prediction),
    segments && segmentTable(model, item, segments),
    evidence(model, item, label, !segments && label !== null && explain),
  ];
}

function showEstimate(model, item, estimate) {
  const { value, interval } = estimate;
  const range = interval ? `90% interval ${interval.map(number).join(" to ")}` : "";
  return [verdict(number(value), range), novelty(estimate), evidence(model, item)];
}

function showEntities(_model, item, { entities }) {
  const marks = entities.map((each) => ({ ...each, kind: "supports", strength: each.confidence }));
  const row = ({ text, label, confidence }) => [text, label, percent(confidence)];
  return [
    verdict(count(entities.length, "entity", "entities")),
    passage(item, marks),
    entities.length > 0 && table(["Text", "Label", "Confidence"], entities.map(row)),
  ];
}

function showEmbedding(_model, _item, { vector: values }) {
  const describe = (step) => `Dimension ${step}: ${number(values[step])}`;
  const lines = [{ kind: "history", start: 0, values }];
  return [
    verdict(`${values.length} dimensions`),
    plot({ title: "The embedding", steps: values.length, label: String, describe, lines }),
  ];
}

export const CLASSIFY = {
  action: "Classify",
  field: "predictions",
  show: showPrediction,
  columns: () => [
    { name: "Label", value: labelOf },
    { name: "Score", value: (each) => (each.label === null ? null : each.confidence), spell: percent },
  ],
  groups: labelsOf,
};

export const REGRESS = {
  action: "Predict",
  field: "predictions",
  show: showEstimate,
  columns: () => [
    { name: "Value", value: ({ value }) => value, spell: number },
    { name: "Low", value: ({ interval }) => interval?.[0], spell: number },
    { name: "High", value: ({ interval }) => interval?.[1], spell: number },
  ],
};

export const ENTITIES = {
  action: "Find entities",
  field: "entities",
  bare: true, // the reply lists only entities, with ids and warnings in `details`
  show: showEntities,
  columns: () => [{ name: "Entities", value: ({ entities }) => entities.length }],
  groups: ({ entities }) => entities.map(({ label }) => label),
};

export const EMBED = { action: "Embed", field: "embeddings", show: showEmbedding };
