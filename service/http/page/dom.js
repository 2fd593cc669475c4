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

/** A menu, and below it whatever `show(index)` makes of the choice. One option needs no menu. */
export function chooser(title, options, show) {
  const shown = html("div", {}, show(0));
  if (options.length === 1) return shown;
  const menu = html(
    "select",
    {},
    options.map((text) => new Option(text)),
  );
  menu.onchange = () => shown.replaceChildren(show(menu.selectedIndex));
  return html("div", { class: "stack" }, html("label", {}, title, menu), shown);
}

/** Shows a message in an element, or hides the element when there is none. */
export function say(element, message) {
  element.textContent = message ?? "";
  element.hidden = !message;
}
