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

export const number = (value) =>
  value.toLocaleString(
    "en",
    Math.abs(value) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 },
  );

export const count = (size, noun, plural = `${noun}s`) =>
  `${size ? size.toLocaleString("en") : "No"} ${size === 1 ? noun : plural}`;

/** `entries` maps a colour's class to its meaning. */
export const legend = (entries) =>
  html(
    "p",
    { class: "legend quiet" },
    Object.entries(entries).map(([kind, text]) => html("span", { class: kind }, text)),
  );

const chosen = new Map(); // the last choice, by the title of its menu

/**
 * A menu, and below it whatever `show(index)` makes of the choice. One option needs no menu.
 * It starts on `start`, or else on the last choice in a menu of the same title.
 */
export function chooser(title, options, show, start = chosen.get(title)) {
  const first = Math.max(0, options.indexOf(start));
  const shown = html("div", {}, show(first));
  if (options.length === 1) return shown;
  const menu = html("select");
  for (const text of options) menu.append(new Option(text));
  menu.selectedIndex = first;
  menu.onchange = () => {
    chosen.set(title, options[menu.selectedIndex]);
    shown.replaceChildren(show(menu.selectedIndex));
  };
  return html("div", { class: "stack" }, html("label", {}, title, menu), shown);
}

export function saveAs(blob, name) {
  const link = html("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000); // the browser reads it later
}

/** Shows a message in an element, or hides the element when there is none. */
export function say(element, message) {
  element.textContent = message || "";
  element.hidden = !message;
}
