// The input card: what it shows for a model, and the request that its contents make.

import { itemRequest, tableRequest } from "./api.js";
import { ROUTES } from "./answers.js";
import { byId } from "./dom.js";
import { fromJson, opened, readFile } from "./files.js";
import { QUANTILES } from "./forecast.js";
import { formatItem, parseTyped } from "./values.js";

const TABLE_FILES = ".csv,.tsv,.txt,.xlsx,.parquet,.arrows,.json,.jsonl,.ndjson,.gz,.zst";
const TYPING_PAUSE = 250; // milliseconds
const COMPARED_LINES = 50; // a text that shares none of these with the last is another table

function hint({ field, task, contract }) {
  if (field === "images") return "Drop or open a picture.";
  if (field === "texts") return "Type a text, or drop a CSV or Excel file with a column of texts.";
  const names = contract.channels ?? contract.columns?.channels ?? [];
  if (names.length > 1) {
    const listed = names.slice(0, 8).join(", ") + (names.length > 8 ? " and more" : "");
    return `Paste a table or JSON, or drop a CSV or Excel file. The channels: ${listed}.`;
  }
  const what = task === "forecaster" ? "a history, oldest value first" : "the values of a sequence";
  return `Paste ${what}, or drop a CSV or Excel file.`;
}

/** An embedder has no labels, and an NLI model judges any. Other classifiers have their own. */
const takesLabels = ({ contract: { labels = [] } }) =>
  !labels.length || labels.some((label) => /^entail/i.test(label));

// A message shows a name or a format in quotes, and people copy those too.
const unquote = (text) => text.trim().replace(/^(['"“])(.*)['"”]\.?$/, "$2");

/** A control's value as its option takes it, or nothing. In a list, quotes protect a comma. */
function valueOf({ type, value, checked, dataset }) {
  if (type === "checkbox") return checked || undefined;
  if (!unquote(value)) return undefined;
  if (type === "number" || "number" in dataset) return Number(value);
  if (!("list" in dataset)) return unquote(value);
  return value.match(/\s*['"“].*?['"”]\.?\s*(?=,|$)|[^,]+/g)?.map(unquote).filter(Boolean);
}

/** The values of the controls that a group shows. */
function valuesIn(group) {
  const controls = [...group.querySelectorAll("label:not([hidden]) > [name]")];
  const entries = controls.map((control) => [control.name, valueOf(control)]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

export class Form {
  #model;
  #file = null;
  #edited = false;
  #drafts = new Map(); // the user's own input, by the kind of item, while another kind is shown
  #sources = new Map(); // what the reading controls were set for: a file's name, or a text's lines
  #timer;

  /** `onEdit` is called as soon as the contents change, and `onChange` when they make a request. */
  constructor(onEdit, onChange) {
    const now = (asked = true) => {
      clearTimeout(this.#timer);
      onChange(asked);
    };
    const useFile = (file) => {
      this.#setFile(file);
      now(Boolean(file));
    };
    const form = byId("ask");
    form.onsubmit = (event) => {
      event.preventDefault();
      now();
    };
    form.onkeydown = (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    };
    form.oninput = ({ target }) => {
      if (target === byId("picker")) return;
      if (target === byId("route")) this.#showRoute();
      this.#edited ||= target === byId("typed") || target === byId("pair");
      clearTimeout(this.#timer);
      this.#timer = setTimeout(onChange, TYPING_PAUSE);
      onEdit();
    };
    byId("example").onclick = () => {
      if (this.#model) this.#loadExample();
      now(false);
    };
    byId("choose").onclick = byId("reopen").onclick = () => byId("picker").click();
    byId("picker").onchange = ({ target }) => {
      if (target.files.length && this.#model) useFile(opened(target.files[0]));
      target.value = ""; // so that the same file can be opened again
    };
    byId("remove").onclick = () => {
      useFile(null);
      byId("choose").focus();
    };
    document.ondragover =
      document.ondragleave =
      document.ondrop =
        (event) => {
          if (!this.#model || !event.dataTransfer.types.includes("Files")) return;
          event.preventDefault();
          document.body.classList.toggle("dropping", event.type === "dragover");
          if (event.type !== "drop") return;
          const item = [...event.dataTransfer.items].find(({ kind }) => kind === "file");
          useFile(opened(item.getAsFile(), item.webkitGetAsEntry()));
        };
  }

  /** The user's own input stays for every model that takes its kind, so two are easy to compare. */
  show(model) {
    if (this.#edited || this.#file) {
      const controls = [...byId("ask").querySelectorAll("textarea, label > *")];
      const values = controls.map((control) => [control, control.value, control.checked]);
      const route = byId("route").value;
      this.#drafts.set(this.#model.field, { values, route, file: this.#file, edited: this.#edited });
    }
    this.#model = model;
    const draft = this.#drafts.get(model.field);
    this.#drafts.delete(model.field);
    if (draft) {
      for (const [control, value, checked] of draft.values) {
        Object.assign(control, { value, checked });
      }
      this.#edited = draft.edited;
      this.#setFile(draft.file);
    } else this.#loadExample();
    const [menu, routes] = [byId("route"), model.routes.filter((route) => route in ROUTES)];
    menu.replaceChildren(...routes.map((route) => new Option(ROUTES[route].action, route)));
    menu.value = routes.includes(draft?.route) ? draft.route : model.route;
    menu.parentElement.hidden = routes.length < 2;
    this.#showRoute();
    byId("hint").textContent = hint(model);
    byId("typed").classList.toggle("numbers", model.field === "sequences");
    byId("picker").accept = model.field === "images" ? "image/*" : TABLE_FILES;
  }

  /** Shows the controls whose `data-for` names this kind of model or this route. */
  #showRoute() {
    const [model, route] = [this.#model, byId("route").value];
    byId("run").textContent = ROUTES[route].action;
    const uses = [route, model.task === "forecaster" ? model.task : model.field];
    if (route === "/classify" && takesLabels(model)) uses.push("candidates");
    for (const label of byId("ask").querySelectorAll("[data-for]")) {
      label.hidden = !label.dataset.for.split(" ").some((use) => uses.includes(use));
    }
  }

  /** The reading controls' values. They outlast an edit, and are cleared for another table. */
  #reading(table) {
    const { field } = this.#model;
    const lines = () => table.trim().split(/\s*\n/, COMPARED_LINES);
    const source = this.#file ? [this.#file.name] : lines();
    if (!source.some((part) => this.#sources.get(field)?.includes(part))) {
      for (const control of byId("columns").querySelectorAll("[name]")) control.value = "";
    }
    this.#sources.set(field, source);
    return valuesIn(byId("columns"));
  }

  #loadExample() {
    const { field, example } = this.#model;
    const [[item], route] = [example[field], byId("route").value];
    byId("ask").reset();
    byId("route").value = route;
    if (field === "sequences") byId("typed").value = formatItem(item);
    if (field === "texts") {
      byId("typed").value = item.text ?? item;
      byId("pair").value = item.pair ?? "";
    }
    this.#edited = false;
    this.#setFile(null);
  }

  #setFile(file) {
    const { field } = this.#model;
    this.#file = file;
    byId("file-name").textContent = file?.name ?? "The model’s example";
    byId("remove").hidden = !file;
    byId("typed").hidden = Boolean(file) || field === "images";
    byId("file").hidden = !byId("typed").hidden;
    byId("pair-field").hidden = Boolean(file) || field !== "texts";
  }

  async #contents() {
    const { field, example } = this.#model;
    const [text, pair] = [byId("typed").value, byId("pair").value];
    if (this.#file) return readFile(this.#file, field);
    if (field === "images") return { items: example.images };
    if (!text.trim()) return {};
    if (field === "texts") return { items: [pair ? { text, pair } : text] };
    const { json, ...contents } = parseTyped(text);
    return json ? fromJson(json, field) : contents;
  }

  /** `{request, items, picture}`. A table has no `items`, and an empty form no `request`. */
  async read(signal) {
    const [model, route] = [this.#model, byId("route").value];
    const { items, table, encoding, picture } = await this.#contents();
    signal.throwIfAborted();
    const options = valuesIn(byId("options"));
    if (route === "/forecast") options.quantiles = QUANTILES;
    if (route === "/classify" && model.task === "embedder") {
      options.candidate_labels ??= byId("labels").placeholder.split(", "); // it has none of its own
    }
    byId("columns").hidden = !table;
    if (items) return { request: itemRequest(model, route, items, options), items, picture };
    if (!table) return {};
    return { request: tableRequest(model, route, table, options, this.#reading(table), encoding) };
  }
}
