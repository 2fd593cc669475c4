// Requests to the service, and the curl commands that match them.

const LONGEST_ARGUMENT = 30_000; // characters; Linux refuses an argument over 128 KiB

const TABLE_TYPES = new Map([
  ["txt", "text/plain"],
  ["xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"],
  ["parquet", "application/vnd.apache.parquet"],
  ["arrows", "application/vnd.apache.arrow.stream"],
]);

let key = ""; // kept in memory only

export function useKey(given) {
  key = given.trim();
}

export const hasKey = () => Boolean(key);

/** Gets a "locked" event whenever the service refuses a request for want of the right key. */
export const service = new EventTarget();

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Relative to the page, so that it also works behind a proxy's path prefix.
function address(path, query = {}) {
  const url = new URL(`.${path}`, document.baseURI);
  // A list of names is a repeated parameter. One of numbers is shorter with commas.
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    (Array.isArray(value) && typeof value[0] === "string" ? value : [value]).map((x) => [name, x]),
  );
  url.search = String(new URLSearchParams(pairs)).replaceAll("%2C", ",");
  return url;
}

/** Milliseconds. The browser's own record leaves out the time that the page was busy drawing. */
function roundTrip(url, started) {
  const record = performance.getEntriesByName(url.href).find((each) => each.startTime >= started);
  performance.clearResourceTimings();
  return record ? record.responseEnd - record.requestStart : performance.now() - started;
}

/** The response, and its body as `text` or a `blob`. A refusal is thrown, with its reason. */
async function fetched(url, form, options = {}) {
  const headers = new Headers(options.headers);
  if (key) headers.set("Authorization", `Bearer ${key}`);
  let response, body;
  try {
    response = await fetch(url, { ...options, headers, cache: "no-store" });
    body = await response[response.ok ? form : "text"]();
  } catch (error) {
    options.signal?.throwIfAborted();
    throw new Error("The service did not answer. Check that it is running.", { cause: error });
  }
  if (response.ok) return { response, body };
  if (response.status === 401) {
    service.dispatchEvent(new Event("locked"));
    throw new Refusal("The service needs its API key. Enter it at the top of the page.", 401);
  }
  const ours = response.headers.get("Content-Type")?.includes("problem+json");
  const detail = ours && JSON.parse(body).detail;
  throw new Refusal(detail || `The server answered ${response.status}.`, response.status);
}

export const getFile = async (path) => (await fetched(address(path), "blob")).body;

export const get = async (path, signal) =>
  JSON.parse((await fetched(address(path), "text", { signal })).body);

/** One bad item of several does not stop the others. */
export function itemRequest(model, route, items, options) {
  const skip = items.length > 1 && { on_error: "skip" };
  const body = JSON.stringify({ model: model.name, ...options, ...skip, [model.field]: items });
  return { route, options, query: {}, headers: { "Content-Type": "application/json" }, body };
}

/** `table` is pasted text or a File, which may be compressed with `encoding`. */
export function tableRequest(model, route, table, options, reading, encoding) {
  const query = { model: model.name, ...options, ...reading, on_error: "skip" };
  const suffix = table.name?.toLowerCase().match(/\.(\w+?)(\.gz|\.zst)?$/)?.[1];
  const headers = { "Content-Type": TABLE_TYPES.get(suffix) ?? "text/csv" };
  if (encoding) headers["Content-Encoding"] = encoding;
  return { route, options, query, headers, body: table };
}

export async function send({ route, query, headers, body }, signal, moreQuery = {}) {
  const [url, started] = [address(route, { ...query, ...moreQuery }), performance.now()];
  const options = { method: "POST", headers, body, signal };
  const { response, body: text } = await fetched(url, "text", options);
  const spans = response.headers.get("Server-Timing") ?? "";
  const span = (name) => Number(spans.match(`${name};dur=([\\d.]+)`)?.[1] ?? 0);
  const timing = { total: roundTrip(url, started), queue: span("queue"), compute: span("compute") };
  return { reply: JSON.parse(text), timing };
}

/** A request about items that were answered already. The record would count them twice. */
export const repeated = (request) => ({
  ...request,
  headers: { ...request.headers, "Seqserve-Record": "no" },
});

/** The same answers as a table of this media type. */
export async function download(request, wanted) {
  const { route, query, headers, body } = repeated(request);
  const options = { method: "POST", headers: { ...headers, Accept: wanted }, body };
  return (await fetched(address(route, query), "blob", options)).body;
}

const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

/** What a person must do before the command works. */
export function curlNeeds({ body }, picture) {
  const file = picture ?? (body instanceof File && body);
  const steps = [
    key && "Set SEQSERVE_API_KEY to the key first.",
    file && `Run it in the folder that holds ${file.name}.`,
  ];
  return steps.filter(Boolean).join(" ");
}

/** With `picture`, the command reads that File instead of spelling out its base64. */
export function curl({ route, query, headers, body }, picture) {
  const command = (data) =>
    [
      `curl ${quoted(address(route, query).href)}`,
      ...(key ? ['-H "Authorization: Bearer $SEQSERVE_API_KEY"'] : []),
      ...Object.entries(headers).map(([name, value]) => `-H '${name}: ${value}'`),
      data,
    ].join(" \\\n  ");
  if (picture) {
    const opening = quoted(body.slice(0, body.lastIndexOf('["') + 2));
    const encode = `base64 < ${quoted(picture.name)} | tr -d '\\n'`;
    return `{ printf %s ${opening}; ${encode}; echo '"]}'; } |\n${command("-d @-")}`;
  }
  if (body instanceof File) return command(`--data-binary ${quoted(`@./${body.name}`)}`);
  if (headers["Content-Type"] === "application/json" && body.length <= LONGEST_ARGUMENT) {
    return command(`-d ${quoted(body)}`);
  }
  const lines = new Set(body.split("\n"));
  let end = "END";
  while (lines.has(end)) end += "_";
  return `${command(`--data-binary @- <<'${end}'`)}\n${body}\n${end}`;
}
