// The service's messages name flags and options. Here they name the page's own controls.

import { byId } from "./dom.js";

const NOT_ON_THE_PAGE = [
  / To answer the other items, set `on_error`.*$/,
  /, or pass --future-file/,
  /^(sequences|texts|images)\[\d+\](?: \(.*?\))?: /,
];
// What is in quotes is the user's own text. It is matched first, so that it stays as it is.
const QUOTED = /(?<!\w)'.*?'(?!\w)|“.*?”/.source;
const FLAG = /(?<=[\s(])--([a-z-]+)(?: '([^']*)')?/.source;
const OPTION = /`([a-z_]+)`|^([a-z_]+)(?=: )/.source;
const NAMES = new RegExp(`${QUOTED}|${FLAG}|${OPTION}`, "g");

/** The label of an option's control. A hidden one had no part in the request, so it has none. */
function labelOf(name) {
  const input = byId("ask").elements.namedItem(name.replaceAll("-", "_"));
  const shown = input?.name && !input.closest("[hidden]");
  return shown && `“${input.labels[0].textContent.trim().split("\n")[0]}”`;
}

function nameControl(words, flag, value, option, start) {
  const name = flag ?? option ?? start;
  const label = name && labelOf(name);
  if (!label) return words;
  return value === undefined ? label : `${label} set to “${value}”`;
}

export function forPage(message) {
  const text = NOT_ON_THE_PAGE.reduce((rest, part) => rest.replace(part, ""), message)
    .replace("--decimal ',' or --decimal '.'", "--decimal")
    .replace(NAMES, nameControl)
    .replace(/\b([Tt]he|a shorter) horizon\b/g, "$1 number of steps ahead")
    .replace("a shorter number", "a smaller number")
    .replace("Shorten the number", "Lower the number");
  // A message may begin with a JSON key, such as "timestamps:", whose spelling matters.
  return text.replace(/^[a-z](?![\w.[\]]*:)/, (letter) => letter.toUpperCase());
}
