// Lists the models, sends what the form holds, and shows the reply.

import { curl, get, itemRequest, send, useKey } from "./api.js";
import { byId, chooser, html, note, say } from "./dom.js";
import { showForecast } from "./forecast.js";
import { Form } from "./form.js";
import { Latency } from "./latency.js";
import { percent, showPrediction } from "./prediction.js";

const BROWSED_ITEMS = 100; // of a table
const REPEAT_PAUSE = 100; // milliseconds
const MOST_REPEATS = 600; // a forgotten tab must not load the service for ever
const KINDS = { sequences: "Series", texts: "Text", images: "Image" };

const form = new Form(run);
const latency = new Latency(byId("latency"));
let model; // as /models/NAME describes it
let latest; // the last request that was answered
let running = new AbortController();
let repeating = new AbortController();

/** Drops what is under way, in the service too, and gives the signal for what comes next. */
function restart() {
  running.abort();
  running = new AbortController();
  return running.signal;
}

function showAnswers(reply, items, signal) {
  const answers = reply.predictions ?? reply.forecasts;
  const explain = async (item) => {
    const request = itemRequest(model, item, { explain: true, top_k: 1 });
    return (await send(request, signal)).reply.predictions[0].importance;
  };
  const show = (place) => {
    const [item, answer] = [items[place], answers[place]];
    return html(
      "div",
      { class: "stack" },
      (reply.forecasts ? showForecast : showPrediction)(model, item, answer, explain),
      (answer.warnings ?? []).map((text) => html("p", { class: "warning" }, text)),
    );
  };
  const names = items.map((_, place) => {
    const { id = place + 1, label, confidence } = answers[place];
    return label === undefined ? String(id) : `${id}: ${label}, ${percent(confidence)}`;
  });
  const part = items.length < answers.length ? `The first ${items.length} of ` : "";
  const title = `${part}${answers.length.toLocaleString("en")} answers`;
  byId("answer").replaceChildren(chooser(title, names, show));
  byId("spoken").textContent = answers.length > 1 ? title : (answers[0].label ?? "Forecast ready");

  const link = byId("download");
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob([JSON.stringify(reply)], { type: "application/json" }));
  link.hidden = false;
}

function showNoAnswer(problem) {
  latest = undefined;
  say(byId("problem"), problem);
  if (problem && !byId("columns").hidden) byId("columns").open = true; // where the fix often is
  byId("answer").replaceChildren(problem ? "" : note("The answer appears here as you type."));
  byId("download").hidden = true;
}

/** Runs `work`, and shows its error unless something newer has replaced it. */
async function attempt(work) {
  const signal = restart();
  byId("result").ariaBusy = true;
  try {
    await work(signal);
  } catch (error) {
    if (!signal.aborted) showNoAnswer(error.message);
  }
  if (!signal.aborted) byId("result").ariaBusy = false;
}

function run() {
  return attempt(async (signal) => {
    byId("curl").textContent = "";
    const { request, item, picture } = await form.read();
    signal.throwIfAborted();
    if (!request) return showNoAnswer();
    byId("curl").textContent = curl(request, picture);
    byId("copy").textContent = "Copy";
    // The service says what it read from a table, so the chart shows what the model saw.
    const { reply, timing } = await send(request, signal, item ? {} : { echo: BROWSED_ITEMS });
    const { inputs = [item], ...answers } = reply;
    latest = request;
    latency.add(timing);
    say(byId("problem"));
    showAnswers(answers, inputs, signal);
  });
}

function choose(name) {
  stopRepeating();
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  return attempt(async (signal) => {
    const details = await get(`/models/${encodeURIComponent(name)}`);
    signal.throwIfAborted();
    model = details;
    form.show(model);
    latency.clear();
    run();
  });
}

function modelCard({ name, version, task, field, device, precision, kernels }) {
  const input = html("input", { type: "radio", name: "model", value: name });
  input.onchange = () => choose(name);
  const portable = device === "cpu" && !kernels ? ", portable graph" : "";
  return html(
    "label",
    { class: "card" },
    input,
    html("strong", {}, name),
    html("span", {}, task === "forecaster" ? "Forecaster" : `${KINDS[field]} classifier`),
    html("span", {}, `v${version} · ${precision} on ${device.toUpperCase()}${portable}`),
  );
}

async function start() {
  try {
    const { models } = await get("/models");
    if (!models.length) throw new Error("No model is loaded. The service’s log says why.");
    byId("models").replaceChildren(...models.map(modelCard));
    const inputs = [...byId("models").querySelectorAll("input")];
    const linked = inputs.find(({ value }) => location.hash === `#${encodeURIComponent(value)}`);
    const first = linked ?? inputs[0];
    first.checked = true;
    say(byId("trouble"));
    await choose(first.value);
    byId("unlock").hidden = true;
    byId("workspace").hidden = false;
  } catch (error) {
    const locked = error.status === 401;
    const wrongKey = byId("key").value && "That key was refused.";
    say(byId("trouble"), locked ? wrongKey : error.message);
    if (locked) {
      byId("unlock").hidden = false;
      byId("key").select();
      byId("key").focus();
    }
  }
}

function stopRepeating() {
  repeating.abort();
  byId("repeat").ariaPressed = false;
}

async function repeat() {
  const { signal } = (repeating = new AbortController());
  byId("repeat").ariaPressed = true;
  try {
    for (let count = 0; count < MOST_REPEATS && !signal.aborted; count++) {
      if (latest && !document.hidden) latency.add((await send(latest, signal)).timing);
      await new Promise((resolve) => setTimeout(resolve, REPEAT_PAUSE));
    }
  } catch (error) {
    if (!signal.aborted) say(byId("problem"), error.message);
  }
  if (!signal.aborted) stopRepeating();
}

async function copy() {
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    // Plain HTTP has no clipboard except on localhost.
    getSelection().selectAllChildren(byId("curl"));
    byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
}

byId("copy").onclick = copy;
byId("repeat").onclick = ({ target }) =>
  target.ariaPressed === "true" ? stopRepeating() : repeat();
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  start();
};
start();
