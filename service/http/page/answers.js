// The answer card: a menu of a reply's items, the chosen one's view, and the buttons that save it.

import { download, itemRequest, send } from "./api.js";
import { showAnomalies } from "./anomalies.js";
import { byId, chooser, html, note, saveAs, say } from "./dom.js";
import { showForecast } from "./forecast.js";
import { forPage } from "./messages.js";
import {
  headline,
  showEmbedding,
  showEntities,
  showEstimate,
  showPrediction,
} from "./prediction.js";

export const ECHOED = 100; // items of a table that one reply spells out

export const ROUTES = {
  "/classify": { action: "Classify", field: "predictions", show: showPrediction },
  "/regress": { action: "Predict", field: "predictions", show: showEstimate },
  "/embed": { action: "Embed", field: "embeddings", show: showEmbedding },
  "/entities": { action: "Find entities", field: "entities", show: showEntities, bare: true },
  "/forecast": { action: "Forecast", field: "forecasts", show: showForecast },
  "/anomalies": { action: "Find anomalies", field: "anomalies", show: showAnomalies },
};

/** `item` is what was sent, unless that was a table. */
export function showAnswers(model, request, { inputs, layout, ...reply }, item, signal) {
  const { field, show, bare } = ROUTES[request.route];
  const withDetails = (each, place) => ({ [field]: each, ...reply.details?.[place] });
  const answers = bare ? reply[field].map(withDetails) : reply[field];
  const items = new Map((inputs ?? [item]).entries());

  async function itemAt(place) {
    if (!items.has(place)) {
      const first = place - (place % ECHOED);
      const { reply: later } = await send(request, signal, { echo: ECHOED, echo_from: first });
      later.inputs.forEach((each, index) => items.set(first + index, each));
    }
    return items.get(place);
  }

  async function explain(each) {
    const asked = itemRequest(model, request.route, each, { explain: true, top_k: 1 });
    return (await send(asked, signal)).reply.predictions[0].importance;
  }

  function view(place) {
    const answer = answers[place];
    const problem = (text) => html("p", { class: "problem" }, forPage(text));
    if (answer.error) return problem(answer.error);
    const box = html("div", { class: "stack" }, note("Reading it…"));
    const warning = (text) => html("p", { class: "warning" }, forPage(text));
    const fill = (each) => {
      const parts = [show(model, each, answer, explain), (answer.warnings ?? []).map(warning)];
      box.replaceChildren(...parts.flat(2).filter(Boolean));
    };
    if (items.has(place)) fill(items.get(place));
    else itemAt(place).then(fill, (error) => box.replaceChildren(problem(error.message)));
    return box;
  }

  const ids = answers.map(({ id }, place) => String(id ?? place + 1));
  const names = answers.map((each, place) => [ids[place], headline(each)].filter(Boolean));
  const skipped = answers.filter(({ error }) => error).length;
  const count = `${answers.length.toLocaleString("en")} answers`;
  const title = skipped ? `${count}, of which ${skipped.toLocaleString("en")} failed` : count;
  const options = names.map((parts) => parts.join(": "));
  byId("answer").replaceChildren(chooser(title, options, view, { name: "item", keys: ids }));
  byId("spoken").textContent = answers.length > 1 ? title : headline(answers[0]) || "Answer ready";
  say(byId("layout"), layout);

  for (const button of byId("save").querySelectorAll("button")) {
    const { type, suffix } = button.dataset;
    button.onclick = async () => {
      try {
        const json = suffix === "json" && new Blob([JSON.stringify(reply)], { type });
        saveAs(json || (await download(request, type)), `${field}.${suffix}`);
      } catch (error) {
        say(byId("problem"), forPage(error.message));
      }
    };
  }
  byId("save").hidden = false;
}
