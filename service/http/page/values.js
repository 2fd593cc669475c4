// Between an item of `sequences` and what people type. Tables are left to the service.

const NUMBER = /^[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?$/i;
const MISSING = /^(|null|none|nan|na|n\/a)$/i;

const brief = (text) => `“${text.length > 30 ? `${text.slice(0, 30)}…` : text}”`;

function finite(value) {
  if (value === Infinity || value === -Infinity) throw new Error("A value is too large.");
  return value;
}

function number(cell, place) {
  if (MISSING.test(cell)) return null;
  if (NUMBER.test(cell)) return finite(Number(cell));
  const fix = /\d,\d/.test(cell)
    ? "could be one number or two. Write decimals with a point, and leave out thousands marks"
    : "is not a number. Write a missing value as null";
  throw new Error(`Value ${place + 1}, ${brief(cell)}, ${fix}.`);
}

/** Commas between digits separate values only when nothing else does: "1,5 2,5" is refused. */
function numbers(line) {
  const text = line.replace(/[,;]$/, "").replaceAll("−", "-");
  const separator = /[\s;]/.test(text) ? / ?[;\t] ?| ?,\s|\s/ : ",";
  return text
    .replace(/[^\S\t]+/g, " ")
    .split(separator)
    .map(number);
}

/** A spreadsheet's row of cells such as `$1,234` goes to the service, as a column. */
function parseLine(text) {
  const cells = text.split(/[\t;]/).map((cell) => cell.trim());
  const spelled = cells.some((cell) => /\d[,\s]\d|[\p{Sc}%]/u.test(cell));
  return cells.length > 1 && spelled ? { table: cells.join("\n") } : { items: [numbers(text)] };
}

export function parseJson(text) {
  try {
    return JSON.parse(text, (_, value) => finite(value));
  } catch (error) {
    throw new Error(`This is not valid JSON: ${error.message}`, { cause: error });
  }
}

/** Gives `{items}` for a line of numbers, `{json}` for JSON, and `{table}` for several lines. */
export function parseTyped(typed) {
  const text = typed.trim();
  const list = text.match(/^\[([^[\]{}]*)\]$/); // also as Python and NumPy print one
  if (list) return { items: [numbers(list[1].trim())] };
  if (/^[[{]/.test(text)) return { json: parseJson(text) };
  return text.includes("\n") ? { table: typed } : parseLine(text);
}

export function formatItem(item) {
  if (Array.isArray(item) && !Array.isArray(item[0])) return item.map(String).join(", ");
  const spell = (value, indent) => {
    const inner = `${indent}  `;
    const block = (lines) => `\n${inner}${lines.join(`,\n${inner}`)}\n${indent}`;
    if (Array.isArray(value)) {
      const parts = value.map((each) => spell(each, inner));
      return `[${Array.isArray(value[0]) ? block(parts) : parts.join(", ")}]`;
    }
    if (value === null || typeof value !== "object") return JSON.stringify(value);
    const field = ([name, each]) => `${JSON.stringify(name)}: ${spell(each, inner)}`;
    return `{${block(Object.entries(value).map(field))}}`;
  };
  return spell(item, "");
}

/** Values in any of their three forms, as a Map of numeric channels. `names` suits unnamed ones. */
export function channels(values, names = []) {
  if (!Array.isArray(values)) {
    const numeric = ([, steps]) => !steps.some((step) => typeof step === "string");
    return new Map(Object.entries(values).filter(numeric));
  }
  const steps = Array.isArray(values[0]) ? values : values.map((value) => [value]);
  const name = (place) =>
    names.length === steps[0].length ? names[place] : `channel ${place + 1}`;
  return new Map(steps[0].map((_, place) => [name(place), steps.map((step) => step[place])]));
}

export const valuesOf = (item) => (Array.isArray(item) ? item : item.values);
