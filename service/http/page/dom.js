// Elements are built, never parsed from strings, so text from a file or a model stays text.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(2).filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const note = (text) => html("p", { class: "quiet" }, text);

/** `entries` maps a colour's class to its meaning. */
export const legend = (entries) =>
  html(
    "p",
    { class: "legend quiet" },
    Object.entries(entries).map(([kind, text]) => html("span", { class: kind }, text)),
  );

const chosen = new Map(); // the key of the last choice, by the name of its menu

/**
 * A menu, and below it whatever `show(index)` makes of the choice. One option needs no menu.
 * A new menu of the same `name` starts on the last choice, if that is among its `keys`.
 */
export function chooser(title, options, show, { name = title, keys = options } = {}) {
  const first = Math.max(0, keys.indexOf(chosen.get(name)));
  const shown = html("div", {}, show(first));
  if (options.length === 1) return shown;
  const menu = html("select");
  for (const text of options) menu.append(new Option(text));
  menu.selectedIndex = first;
  menu.onchange = () => {
    chosen.set(name, keys[menu.selectedIndex]);
    shown.replaceChildren(show(menu.selectedIndex));
  };
  return html("div", { class: "stack" }, html("label", {}, title, menu), shown);
}

/** A table that says so when it is wider than its box. */
export function table(head, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((text) => html(tag, {}, text)));
  const body = html("table", {}, row("th", head));
  for (const cells of rows) body.append(row("td", cells));
  const scroll = html("div", { class: "scroll", tabindex: 0 }, body);
  const sign = note("Scroll sideways for more columns →");
  const check = () => (sign.hidden = scroll.scrollWidth <= scroll.clientWidth);
  new ResizeObserver(check).observe(scroll);
  return html("div", {}, sign, scroll);
}

export function saveAs(blob, name) {
  const link = html("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000); // the browser reads it later
}

/** Shows a message in an element, or hides the element when there is none. */
export function say(element, message) {
  element.textContent = message ?? "";
  element.hidden = !message;
}
