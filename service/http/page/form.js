// The input card: what it shows for a model, and the request that its contents make.

import { itemRequest, tableRequest } from "./api.js";
import { byId } from "./dom.js";
import { QUANTILES } from "./forecast.js";
import { formatItem, parseTyped } from "./values.js";

const TYPING_PAUSE = 250; // milliseconds

function hint({ field, task, contract }) {
  if (field === "images") return "Drop or open a picture.";
  if (field === "texts") return "Type a text, or drop a CSV file with a column of texts.";
  const names = contract.channels ?? contract.columns?.channels ?? [];
  if (names.length > 1) {
    const listed = names.slice(0, 8).join(", ") + (names.length > 8 ? " and more" : "");
    return `Paste a table or JSON, or drop a CSV file. The channels: ${listed}.`;
  }
  const what = task === "forecaster" ? "a history, oldest value first" : "the values of a sequence";
  return `Paste ${what}, or drop a CSV file.`;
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
    const forecaster = model.task === "forecaster";
    byId("hint").textContent = hint(model);
    byId("run").textContent = forecaster ? "Forecast" : "Classify";
    byId("horizon-field").hidden = !forecaster;
    byId("typed").classList.toggle("numbers", model.field === "sequences");
    byId("picker").accept = model.field === "images" ? "image/*" : ".csv,.tsv,.txt";
    for (const label of byId("columns").querySelectorAll("[data-for]")) {
      label.hidden = ![model.task, model.field].includes(label.dataset.for);
    }
  }

  #loadExample() {
    const { field, example } = this.#model;
    const [item] = example[field];
    byId("ask").reset();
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
    const model = this.#model;
    const { item, table, picture } = await this.#contents();
    const options = {};
    if (model.task === "forecaster") {
      if (byId("horizon").value) options.horizon = byId("horizon").valueAsNumber;
      options.quantiles = QUANTILES;
    }
    byId("columns").hidden = !table;
    if (!table) return item ? { request: itemRequest(model, item, options), item, picture } : {};
    for (const input of byId("columns").querySelectorAll("label:not([hidden]) input")) {
      if (input.value.trim()) options[input.name] = input.value.trim();
    }
    return { request: tableRequest(model, table, options) };
  }
}
