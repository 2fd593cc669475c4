// The input card: what it shows for a model, and the request that its contents make.

import { itemRequest, tableRequest } from "./api.js";
import { ROUTES } from "./answers.js";
import { byId } from "./dom.js";
import { QUANTILES } from "./forecast.js";
import { formatItem, parseTyped } from "./values.js";

const TABLE_FILES = ".csv,.tsv,.txt,.xlsx,.parquet,.arrows";
const TYPING_PAUSE = 250; // milliseconds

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

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").at(-1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export class Form {
  #model;
  #file = null;
  #edited = false;
  #source; // the file, or the first line of the text, that the reading controls were set for
  #timer;

  /** `onChange` is called whenever the contents make a new request. */
  constructor(onChange) {
    const now = () => {
      clearTimeout(this.#timer);
      onChange();
    };
    const useFile = (file) => {
      this.#setFile(file);
      now();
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
      this.#edited ||= target === byId("typed");
      clearTimeout(this.#timer);
      this.#timer = setTimeout(onChange, TYPING_PAUSE);
    };
    byId("example").onclick = () => {
      this.#loadExample();
      now();
    };
    byId("choose").onclick = () => byId("picker").click();
    byId("picker").onchange = ({ target }) => {
      if (target.files.length) useFile(target.files[0]);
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
          if (event.type === "drop") useFile(event.dataTransfer.files[0]);
        };
  }

  /** The user's own input stays if this model takes the same kind, so two are easy to compare. */
  show(model) {
    const keep = (this.#edited || this.#file) && model.field === this.#model.field;
    this.#model = model;
    if (keep) this.#setFile(this.#file);
    else this.#loadExample();
    const [menu, last] = [byId("route"), byId("route").value];
    const routes = model.routes.filter((route) => route in ROUTES);
    menu.replaceChildren(...routes.map((route) => new Option(ROUTES[route].action, route)));
    menu.value = keep && routes.includes(last) ? last : model.route;
    menu.parentElement.hidden = routes.length < 2;
    this.#showRoute();
    byId("hint").textContent = hint(model);
    byId("typed").classList.toggle("numbers", model.field === "sequences");
    byId("picker").accept = model.field === "images" ? "image/*" : TABLE_FILES;
    const kind = model.task === "forecaster" ? model.task : model.field;
    for (const label of byId("columns").querySelectorAll("[data-for]")) {
      label.hidden = !label.dataset.for.split(" ").includes(kind);
    }
  }

  #showRoute() {
    const route = byId("route").value;
    byId("run").textContent = ROUTES[route].action;
    byId("horizon-field").hidden = route !== "/forecast";
    const { labels = [] } = this.#model.contract;
    const takesLabels = !labels.length || labels.some((label) => /^entail/i.test(label));
    byId("labels-field").hidden = route !== "/classify" || !takesLabels;
  }

  /** The reading controls' values. Those that were set for another table are cleared. */
  #reading(table) {
    const controls = [...byId("columns").querySelectorAll("label:not([hidden]) > [name]")];
    const source = table instanceof File ? table : table.trimStart().split("\n", 1)[0];
    if (source !== this.#source) for (const control of controls) control.value = "";
    this.#source = source;
    // A message shows a name or a format in quotes, and people copy those too.
    const typed = (control) => control.value.trim().replace(/^(['"“])(.*)['"”]\.?$/, "$2");
    return Object.fromEntries(controls.filter(typed).map((each) => [each.name, typed(each)]));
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
    const [file, text, pair] = [this.#file, byId("typed").value, byId("pair").value];
    if (field === "images") {
      return file ? { item: await base64(file), picture: file } : { item: example.images[0] };
    }
    if (file) return { table: file };
    if (!text.trim()) return {};
    return field === "texts" ? { item: pair ? { text, pair } : text } : parseTyped(text);
  }

  /** `{request, item, picture}`. A table has no `item`, and an empty form no `request`. */
  async read() {
    const [model, route] = [this.#model, byId("route").value];
    const { item, table, picture } = await this.#contents();
    const options = {};
    if (route === "/forecast") {
      if (byId("horizon").value) options.horizon = byId("horizon").valueAsNumber;
      options.quantiles = QUANTILES;
    }
    if (!byId("labels-field").hidden) {
      // An NLI model has labels of its own, and an embedder falls back on the example's.
      const { value, placeholder } = byId("labels");
      const labels = value.trim() || (model.task === "embedder" && placeholder);
      if (labels) options.candidate_labels = [labels];
    }
    byId("columns").hidden = !table;
    if (item) return { request: itemRequest(model, route, item, options), item, picture };
    if (!table) return {};
    return { request: tableRequest(model, route, table, { ...options, ...this.#reading(table) }) };
  }
}
