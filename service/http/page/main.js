// Lists the models, sends what the form holds, and shows the reply.

import { ECHOED, showAnswers } from "./answers.js";
import { curl, curlNeeds, get, getFile, hasKey, send, useKey } from "./api.js";
import { byId, html, note, saveAs, say } from "./dom.js";
import { Form } from "./form.js";
import { Latency } from "./latency.js";
import { forPage } from "./messages.js";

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

function showNoAnswer(problem) {
  latest = undefined;
  say(byId("problem"), problem && forPage(problem));
  say(byId("layout"));
  if (problem) byId("columns").open = true; // where the fix often is
  byId("answer").replaceChildren(problem ? "" : note("The answer appears here as you type."));
  byId("save").hidden = true;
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
    say(byId("curl-needs"), curlNeeds(request, picture));
    byId("copy").textContent = "Copy";
    // The service says what it read from a table, so the chart shows what the model saw.
    const { reply, timing } = await send(request, signal, item ? {} : { echo: ECHOED });
    latency.add(timing);
    say(byId("problem"));
    latest = request;
    const [only, ...others] = Object.values(reply).find(Array.isArray);
    if (only.error && !others.length) throw new Error(only.error);
    if (only.warnings?.some((text) => text.includes("--"))) byId("columns").open = true;
    showAnswers(model, request, reply, item, signal);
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
    linkReport(`/models/${encodeURIComponent(name)}/report`);
    latency.clear();
    run();
  });
}

/** A link cannot carry the key, so behind one the report is saved in place of opened. */
function linkReport(path) {
  byId("report").href = `.${path}`;
  byId("report").onclick = (event) => {
    if (!hasKey()) return;
    event.preventDefault();
    getFile(path).then(
      (file) => saveAs(file, `${model.name}-report.html`),
      (error) => say(byId("problem"), error.message),
    );
  };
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
    html("span", {}, task === "forecaster" ? "Forecaster" : `${KINDS[field]} ${task}`),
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
