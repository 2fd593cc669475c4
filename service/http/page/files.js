// From a file or a JSON text to what the service takes: `{items}`, or a `{table}`.

import { parseJson } from "./values.js";

const ENCODINGS = { "31,139,8": "gzip", "40,181,47": "zstd" }; // by a file's first bytes
const JSON_NAME = /\.(json|jsonl|ndjson)(\.gz)?$/i;
const ARCHIVE_NAME = /\.(zip|bz2|xz|7z|rar|tar|tgz|tar\.gz|json\w*\.zst)$/i;

/** The user must choose the file again. */
export class StaleFile extends Error {}

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const isRecords = (value) => Array.isArray(value) && value.length > 0 && value.every(isObject);

function toCsv(rows) {
  const cell = (value) =>
    typeof value === "string" || typeof value === "object"
      ? `"${(typeof value === "string" ? value : JSON.stringify(value)).replaceAll('"', '""')}"`
      : String(value);
  const line = (cells) => cells.map((value) => ((value ?? null) === null ? "" : cell(value)));
  return rows.map((cells) => line(cells).join(",")).join("\n");
}

function fromRecords(records) {
  const names = [...new Set(records.flatMap(Object.keys))];
  return toCsv([names, ...records.map((record) => names.map((name) => record[name]))]);
}

/** As pandas writes a table: {column: {index: cell}}, or a list for each column. */
function fromColumns(columns) {
  const [names, cells] = [Object.keys(columns), Object.values(columns)];
  const index = Object.keys(cells[0]);
  const rows = index.map((key) => cells.map((column) => column[key]));
  if (index.every((key) => /^\d{1,7}$/.test(key))) return toCsv([names, ...rows]);
  return toCsv([["time", ...names], ...rows.map((row, place) => [index[place], ...row])]);
}

/** JSON may hold a request, its items, one item, or a table's records or columns. */
export function fromJson(value, field) {
  if (Array.isArray(value?.[field])) return { items: value[field] };
  if (isRecords(value)) {
    return "values" in value[0] ? { items: value } : { table: fromRecords(value) };
  }
  if (Array.isArray(value)) return { items: field === "texts" ? value : [value] };
  if (!isObject(value) || "values" in value) return { items: [value] };
  const parts = Object.values(value);
  if (value.columns && Array.isArray(value.data)) {
    return { table: toCsv([value.columns, ...value.data]) };
  }
  if (parts.some(isRecords)) return fromJson(parts.find(isRecords), field);
  const isColumn = (part) => part !== null && typeof part === "object";
  return parts.length && parts.every(isColumn) ? { table: fromColumns(value) } : { items: [value] };
}

function parseJsonFile(text) {
  const lines = text.trim().split(/\s*\n\s*/);
  const isLines = lines.length > 1 && lines.every((line) => /^\{.*\}$/.test(line));
  return isLines ? lines.map(parseJson) : parseJson(text);
}

/** Copies the file as it is now, so that saving and curl use what was answered. */
async function copyFile({ name, open }) {
  try {
    return new File([await (await open()).arrayBuffer()], name);
  } catch (error) {
    const message = `“${name}” has changed on the disk, or cannot be read. Open it again.`;
    throw new StaleFile(message, { cause: error });
  }
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").at(-1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** A browser reads a dropped file anew after a change, but not one from its file dialog. */
export function opened(file, entry) {
  const open = () => (entry?.isFile ? new Promise((...ends) => entry.file(...ends)) : file);
  return { name: file.name, open };
}

/** Reads what `opened` gave. A table may come with its `encoding`, and items with a `picture`. */
export async function readFile(source, field) {
  const file = await copyFile(source);
  if (!file.size) throw new Error(`“${file.name}” is empty. Check that it was saved.`);
  if (field === "images") return { items: [await base64(file)], picture: file };
  if (ARCHIVE_NAME.test(file.name)) {
    throw new Error(`“${file.name}” is an archive. Unpack it, and open the table inside.`);
  }
  const encoding = ENCODINGS[new Uint8Array(await file.slice(0, 3).arrayBuffer())];
  if (!JSON_NAME.test(file.name)) return { table: file, encoding };
  const unpacked = encoding ? file.stream().pipeThrough(new DecompressionStream(encoding)) : file;
  return fromJson(parseJsonFile(await new Response(unpacked).text()), field);
}
