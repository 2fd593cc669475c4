// The answer card: a table of a reply's items, the chosen one's view, and the buttons that save it.

import { download, itemRequest, repeated, send } from "./api.js";
import { ANOMALIES } from "./anomalies.js";
import { byId, count, html, note, saveAs, say } from "./dom.js";
import { FORECAST } from "./forecast.js";
import { forPage } from "./messages.js";
import { CLASSIFY, EMBED, ENTITIES, REGRESS, textOf } from "./prediction.js";
import { browser } from "./tables.js";

const ECHOED = { texts: 1_000_000, sequences: 100 }; // the table shows texts, but no series' values
const SHOWN_CHARACTERS = 300; // of a text, in its row
const [WARNED, FAILED] = [Symbol("With warnings"), Symbol("Failed")];

/**
 * Each has its button's `action`, the reply's `field`, and `show`, which draws one answer.
 * For the table of all answers it may have `groups`, as `browser` takes them, and
 * `columns(model, answer)`, which gives the columns for answers like this one.
 */
export const ROUTES = {
  "/classify": CLASSIFY,
  "/regress": REGRESS,
  "/embed": EMBED,
  "/entities": ENTITIES,
  "/forecast": FORECAST,
  "/anomalies": ANOMALIES,
};

let chosenId; // stays chosen in the next reply

/** Asks for a table's items as they were read, so that a chart shows what the model saw. */
export const echoQuery = (model, from = 0) => ({ echo: ECHOED[model.field], echo_from: from });

function listAnswers(reply, { field, bare }) {
  const withDetails = (each, place) => ({ [field]: each, ...reply.details?.[place] });
  return bare ? reply[field].map(withDetails) : reply[field];
}

/** The table of all answers. A row has an `id`, an `answer` and, for texts, an `item`. */
function answerTable(model, route, rows, chosen, onChoose) {
  const ofAnswer = (column) => ({
    ...column,
    value: ({ answer }) => (answer.error ? null : column.value(answer)),
  });
  const remarks = ({ error, warnings }) => (error ? [error] : (warnings ?? []));
  const mark = (_, { answer }) => {
    const title = remarks(answer).map(forPage).join("\n");
    const kind = answer.error ? "failed" : "warned";
    return html("span", { class: kind, title }, answer.error ? "✕ failed" : "⚠ warning");
  };
  const sample = rows.find(({ answer }) => !answer.error)?.answer;
  const columns = [
    { name: "Id", value: ({ id }) => id },
    model.field === "texts" && {
      name: "Text",
      kind: "prose",
      value: ({ item }) => textOf(item),
      spell: (text) => html("span", {}, text.slice(0, SHOWN_CHARACTERS)),
    },
    ...((sample && route.columns?.(model, sample)) ?? []).map(ofAnswer),
    rows.some(({ answer }) => remarks(answer).length) && {
      name: "Notes",
      value: ({ answer }) => remarks(answer).length || null,
      spell: mark,
    },
  ].filter(Boolean);
  const groups = ({ answer }) =>
    answer.error
      ? [FAILED]
      : [...(route.groups?.(answer) ?? []), ...(answer.warnings?.length ? [WARNED] : [])];
  return browser({ noun: "answer", columns, rows, groups, chosen, onChoose });
}

/** Shows a reply, and gives a few words on it. `sent` has the items, unless a table was sent. */
export function showAnswers(model, asked, { inputs, layout, ...reply }, sent, signal) {
  const route = ROUTES[asked.route];
  const [answers, { per }] = [listAnswers(reply, route), asked.options];
  if (answers.length === 1 && answers[0].error) throw new Error(answers[0].error);
  // Whatever follows from this reply goes to the version that gave it.
  const request = { ...asked, query: { ...asked.query, version: reply.version } };
  const items = new Map((inputs ?? sent).entries());
  const detail = html("div", { id: "detail", class: "stack" });
  let viewing = new AbortController();

  async function readItem(place, signal) {
    const first = place - (place % ECHOED[model.field]);
    const { reply: later } = await send(repeated(request), signal, echoQuery(model, first));
    later.inputs.forEach((each, index) => items.set(first + index, each));
    return items.get(place);
  }

  async function explain(item, signal) {
    const options = { ...asked.options, version: reply.version, explain: true, top_k: 1 };
    const request = repeated(itemRequest(model, asked.route, [item], options));
    const explained = await send(request, signal);
    return explained.reply.predictions[0].importance;
  }

  /** Shows one answer, and drops what the last one was waiting for. */
  function view(place) {
    viewing.abort();
    viewing = new AbortController();
    const [own, answer] = [AbortSignal.any([signal, viewing.signal]), answers[place]];
    const heading = answers.length > 1 && html("h3", {}, `Item ${rows[place].id}`);
    const put = (...parts) => detail.replaceChildren(...[heading, parts].flat(3).filter(Boolean));
    const remark = (kind) => (text) => html("p", { class: kind }, forPage(text));
    const fill = (item) =>
      put(
        route.show(model, item, answer, { per, explain: () => explain(item, own) }),
        (answer.warnings ?? []).map(remark("warning")),
      );
    if (answer.error) return put(remark("problem")(answer.error));
    if (items.has(place)) return fill(items.get(place));
    put(note("Reading it…"));
    readItem(place, own).then(fill, (error) => own.aborted || put(remark("problem")(error.message)));
  }

  const rows = answers.map((answer, place) => ({
    id: String(answer.id ?? place + 1),
    answer,
    item: items.get(place),
  }));
  const kept = rows.findIndex(({ id }) => id === chosenId);
  const first = kept >= 0 ? kept : Math.max(0, answers.findIndex(({ error }) => !error));
  const choose = (place) => {
    chosenId = rows[place].id;
    view(place);
  };
  view(first);
  const all = answers.length > 1 ? answerTable(model, route, rows, first, choose) : "";
  byId("answer").replaceChildren(all, detail);
  say(byId("layout"), layout && forPage(layout));
  // A warning that names a flag is settled by one of the reading controls.
  if (answers[0].warnings?.some((text) => text.includes("--"))) byId("columns").open = true;

  for (const button of byId("save").querySelectorAll("button")) {
    const { type, suffix } = button.dataset;
    button.onclick = async () => {
      try {
        const json = suffix === "json" && new Blob([JSON.stringify(reply)], { type });
        saveAs(json || (await download(request, type)), `${route.field}.${suffix}`);
      } catch (error) {
        say(byId("problem"), forPage(error.message));
      }
    };
  }
  if (answers.length > 1) return count(answers.length, "answer");
  return detail.querySelector(".verdict")?.textContent ?? "Answer ready";
}
