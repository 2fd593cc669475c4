// The service's messages name flags and JSON fields. Here they name the page's own controls.

import { byId } from "./dom.js";

const NOT_ON_THE_PAGE = [
  / To answer the other items, set `on_error`.*$/,
  /, or pass --future-file/,
  /^(sequences|texts|images)\[\d+\](?: \(.*?\))?: /,
];

/** The label of the control for a flag or a field, or the words themselves if there is none. */
function control(words, name) {
  const input = byId("ask").elements.namedItem(name.replaceAll("-", "_"));
  return input ? `“${input.labels[0].firstChild.textContent.trim()}”` : words;
}

export function forPage(message) {
  const text = NOT_ON_THE_PAGE.reduce((rest, part) => rest.replace(part, ""), message)
    .replace("--decimal ',' or --decimal '.'", "--decimal")
    .replace(/(--[a-z-]+) '([^']*)'/g, "$1 set to “$2”")
    .replace(/(?<=\s)--([a-z-]+)/g, control)
    .replace(/`([a-z_]+)`/g, control)
    .replace(/^([a-z_]+)(?=: )/, control)
    .replace(/\b([Tt]he|a shorter) horizon\b/g, "$1 number of steps ahead")
    .replace("a shorter number", "a smaller number")
    .replace("Shorten the number", "Lower the number");
  return text[0].toUpperCase() + text.slice(1);
}
