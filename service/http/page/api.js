// Requests to the service, and the curl commands that match them.

const LONGEST_ARGUMENT = 30_000; // characters; Linux refuses an argument over 128 KiB

let key = ""; // kept in memory only

export function useKey(given) {
  key = given.trim();
}

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Relative to the page, so that it also works behind a proxy's path prefix.
function address(path, query = {}) {
  const url = new URL(`.${path}`, document.baseURI);
  url.search = String(new URLSearchParams(query)).replaceAll("%2C", ",");
  return url;
}

/** Milliseconds. The browser's own record leaves out the time that the page was busy drawing. */
function roundTrip(url, started) {
  const record = performance.getEntriesByName(url.href).find((each) => each.startTime >= started);
  performance.clearResourceTimings();
  return record ? record.responseEnd - record.requestStart : performance.now() - started;
}

async function exchange(url, options = {}) {
  const headers = new Headers(options.headers);
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const started = performance.now();
  let response, text;
  try {
    response = await fetch(url, { ...options, headers });
    text = await response.text();
  } catch (error) {
    options.signal?.throwIfAborted();
    throw new Error("The service did not answer. Check that it is running.", { cause: error });
  }
  const total = roundTrip(url, started);
  if (!response.ok) {
    const ours = response.headers.get("Content-Type")?.includes("problem+json");
    const detail = ours ? JSON.parse(text).detail : `The server answered ${response.status}.`;
    throw new Refusal(detail, response.status);
  }
  const spans = response.headers.get("Server-Timing") ?? "";
  const span = (name) => Number(spans.match(`${name};dur=([\\d.]+)`)?.[1] ?? 0);
  const timing = { total, queue: span("queue"), compute: span("compute") };
  return { reply: JSON.parse(text), timing };
}

export const get = async (path) => (await exchange(address(path))).reply;

export function itemRequest(model, item, options) {
  const body = JSON.stringify({ model: model.name, ...options, [model.field]: [item] });
  return { route: model.route, query: {}, type: "application/json", body };
}

/** `table` is pasted text or a File. */
export function tableRequest(model, table, options) {
  const query = { model: model.name, ...options };
  return { route: model.route, query, type: "text/csv", body: table };
}

export function send({ route, query, type, body }, signal, moreQuery = {}) {
  const options = { method: "POST", headers: { "Content-Type": type }, body, signal };
  return exchange(address(route, { ...query, ...moreQuery }), options);
}

const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

/** With `picture`, the command reads that File instead of spelling out its base64. */
export function curl({ route, query, type, body }, picture) {
  const command = (data) =>
    [
      `curl ${quoted(address(route, query).href)}`,
      ...(key ? ['-H "Authorization: Bearer $SEQSERVE_API_KEY"'] : []),
      `-H 'Content-Type: ${type}'`,
      data,
    ].join(" \\\n  ");
  if (picture) {
    const opening = quoted(body.slice(0, body.lastIndexOf('["') + 2));
    const encode = `base64 < ${quoted(picture.name)} | tr -d '\\n'`;
    return `{ printf %s ${opening}; ${encode}; echo '"]}'; } |\n${command("-d @-")}`;
  }
  if (body instanceof File) return command(`--data-binary ${quoted(`@./${body.name}`)}`);
  if (type === "application/json" && body.length <= LONGEST_ARGUMENT) {
    return command(`-d ${quoted(body)}`);
  }
  const lines = new Set(body.split("\n"));
  let end = "END";
  while (lines.has(end)) end += "_";
  return `${command(`--data-binary @- <<'${end}'`)}\n${body}\n${end}`;
}
