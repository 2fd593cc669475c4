// Lists the models, sends what the form holds, and shows the reply.

import { echoQuery, showAnswers } from "./answers.js";
import { curl, curlNeeds, get, getFile, hasKey, repeated, send, service, useKey } from "./api.js";
import { byId, html, note, saveAs, say } from "./dom.js";
import { StaleFile } from "./files.js";
import { Form } from "./form.js";
import { Latency } from "./latency.js";
import { showLive } from "./live.js";
import { forPage } from "./messages.js";

const REPEAT_PAUSE = 100; // milliseconds
const LIVE_PAUSE = 15_000; // the service renews its live scores this often
const MOST_REPEATS = 600; // a forgotten tab must not load the service for ever
const KINDS = { sequences: "Series", texts: "Text", images: "Image" };

const form = new Form(outdate, run);
const latency = new Latency(byId("latency"));
let model; // the chosen one as /models/NAME describes it, once that has come
let latest; // the request whose answer is shown
let running = new AbortController();
let repeating = new AbortController();

const chosenCard = () => byId("models").querySelector(":checked");

/** Marks the answer as out of date, and drops what is under way, in the service too. */
function outdate() {
  running.abort();
  running = new AbortController();
  latest = undefined;
  byId("result").ariaBusy = true;
  byId("save").disabled = true;
}

/** Says how a request ended: to a screen reader, and in a bar while the answer is out of sight. */
function announce(text, failed) {
  byId("spoken").textContent = failed ? "" : text; // a problem is an alert of its own
  say(byId("jump"), text);
  byId("jump").classList.toggle("failed", Boolean(failed));
}

function showNoAnswer(error) {
  const problem = error && forPage(error.message);
  say(byId("problem"), problem);
  say(byId("layout"));
  announce(problem, error);
  if (error) byId("columns").open = true; // where the fix often is
  byId("reopen").hidden = !(error instanceof StaleFile);
  byId("answer").replaceChildren(error ? "" : note("The answer appears here as you type."));
  byId("save").hidden = true;
}

/** Fetches the chosen model's details, and shows those that a new version or actual changes. */
async function describe(signal) {
  const card = chosenCard();
  const path = `/models/${encodeURIComponent(card.value)}`;
  const details = await get(path, signal);
  if (card !== chosenCard()) return;
  card.parentElement.lastChild.textContent = versionLine(details);
  linkReport(`${path}/report`);
  showLive(details.live);
  if (!model) form.show(details);
  model = details;
}

/** After a failure the page keeps what it has, since the next request reports what is wrong. */
const refresh = () => describe().catch(() => {});

async function answer(signal) {
  byId("curl").textContent = "";
  if (!model) await describe(signal);
  const { request, items, picture } = await form.read(signal);
  if (!request) return showNoAnswer();
  byId("curl").textContent = curl(request, picture);
  say(byId("curl-needs"), curlNeeds(request, picture));
  byId("copy").textContent = "Copy";
  const { reply, timing } = await send(request, signal, items ? {} : echoQuery(model));
  latency.add(timing);
  if (reply.version !== model.version) await describe(signal);
  announce(showAnswers(model, request, reply, items, signal));
  say(byId("problem"));
  latest = request;
  byId("reopen").hidden = true;
  byId("save").hidden = byId("save").disabled = false;
}

/** Answers what the form holds. If the user `asked` for that, it is brought into sight. */
async function run(asked = false) {
  outdate();
  const { signal } = running;
  try {
    await answer(signal);
  } catch (error) {
    if (!signal.aborted) showNoAnswer(error);
  }
  if (signal.aborted) return;
  byId("result").ariaBusy = false;
  if (asked && byId("jump").checkVisibility() && byId("unlock").hidden) byId("jump").click();
}

function choose() {
  stopRepeating();
  history.replaceState(null, "", `#${encodeURIComponent(chosenCard().value)}`);
  model = undefined; // so that nothing goes to the last one, even if this one fails to load
  byId("report").removeAttribute("href");
  showLive();
  latency.clear();
  return run();
}

/** A link cannot carry the key, so behind one the report is saved in place of opened. */
function linkReport(path) {
  byId("report").href = `.${path}`;
  byId("report").onclick = (event) => {
    if (!hasKey()) return;
    event.preventDefault();
    getFile(path).then(
      (file) => saveAs(file, `${chosenCard().value}-report.html`),
      (error) => say(byId("problem"), error.message),
    );
  };
}

function versionLine({ version, device, precision, kernels }) {
  const portable = device === "cpu" && !kernels ? ", portable graph" : "";
  return `v${version} · ${precision} on ${device.toUpperCase()}${portable}`;
}

function modelCard(summary) {
  const { name, task, field } = summary;
  const input = html("input", { type: "radio", name: "model", value: name });
  input.onchange = choose;
  return html(
    "label",
    { class: "card" },
    input,
    html("strong", {}, name),
    html("span", {}, task === "forecaster" ? "Forecaster" : `${KINDS[field]} ${task}`),
    html("span", {}, versionLine(summary)),
  );
}

async function start() {
  try {
    const { models } = await get("/models");
    if (!models.length) throw new Error("No model is loaded. The service’s log says why.");
    byId("models").replaceChildren(...models.map(modelCard));
    const inputs = [...byId("models").querySelectorAll("input")];
    const linked = inputs.find(({ value }) => location.hash === `#${encodeURIComponent(value)}`);
    (linked ?? inputs[0]).checked = true;
    byId("workspace").hidden = false;
    await choose();
  } catch (error) {
    if (error.status !== 401) say(byId("trouble"), error.message);
  }
}

function askForKey() {
  if (!byId("unlock").hidden) return;
  say(byId("trouble"), hasKey() && "That key was refused.");
  byId("unlock").hidden = false;
  byId("key").select();
  byId("key").focus();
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
      const request = latest && !document.hidden && repeated(latest);
      if (request) latency.add((await send(request, signal)).timing);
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
  say(byId("trouble"));
  byId("unlock").hidden = true;
  if (chosenCard()) run();
  else start();
};
service.addEventListener("locked", askForKey);
byId("jump").onclick = () => byId("result").scrollIntoView();
// The margins leave out the foot of the screen, and take in all that is above it.
new IntersectionObserver(
  (entries) => document.body.classList.toggle("answer-below", !entries.at(-1).isIntersecting),
  { rootMargin: "100000px 0px -160px 0px" },
).observe(byId("result"));
setInterval(() => model?.live && !document.hidden && refresh(), LIVE_PAUSE);
start();
