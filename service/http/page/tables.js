// Tables: a plain one, and one whose rows can be sorted, filtered and chosen.

import { count, html, note } from "./dom.js";

const PAGE_ROWS = 50;
const MOST_GROUPS = 12; // the rarer ones are found with the filter
const { compare } = new Intl.Collator("en", { numeric: true });

/** Puts a table in a box that says so when it hides columns. */
function scrolling(element) {
  const scroll = html("div", { class: "scroll", tabindex: 0 }, element);
  const sign = note("Scroll sideways for more columns →");
  const observer = new ResizeObserver(
    () => (sign.hidden = scroll.scrollWidth <= scroll.clientWidth),
  );
  for (const each of [scroll, element]) observer.observe(each);
  return html("div", {}, sign, scroll);
}

export function table(head, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((text) => html(tag, {}, text)));
  const body = html("table", {}, row("th", head));
  for (const cells of rows) body.append(row("td", cells));
  return scrolling(body);
}

/** Orders cells upwards with `direction` 1, or downwards with -1. Empty ones come last. */
function compareCells(a, b, direction) {
  if (a === null || b === null) return (a === null) - (b === null);
  return direction * (typeof a === "number" && typeof b === "number" ? a - b : compare(a, b));
}

/** A button for each group, with its count. `onChange` gets the pressed one's group, if any. */
function groupButtons(groups, onChange) {
  const counts = new Map();
  for (const group of groups.flat()) counts.set(group, (counts.get(group) ?? 0) + 1);
  // A symbol is a group of the page's own, which no label can be taken for.
  const own = (group) => typeof group === "symbol";
  const ranked = [...counts].sort((a, b) => own(a[0]) - own(b[0]) || b[1] - a[1]);
  const shown = ranked.filter(([group], place) => place < MOST_GROUPS || own(group));
  const buttons = shown.map(([group, size]) => {
    const text = `${own(group) ? group.description : group}: ${size.toLocaleString("en")}`;
    const button = html("button", { type: "button", "aria-pressed": false }, text);
    button.onclick = () => {
      const pressed = button.ariaPressed !== "true";
      for (const each of buttons) each.ariaPressed = pressed && each === button;
      onChange(pressed ? group : undefined);
    };
    return button;
  });
  const others = ranked.length - shown.length;
  return [...buttons, others && note(`and ${others} more`)];
}

/**
 * A table of `rows` to sort, filter and choose from, with a pointer or the arrow keys.
 *
 * A column has a `name` and `value(row)`, by which it sorts. It may have `spell(value, row)`, for
 * what its cell shows, and a `kind` (a CSS class). `groups(row)` lists what a row is counted under.
 * `onChoose` gets the place of a row, which is `chosen` at first.
 */
export function browser({ noun, columns, rows, groups = () => [], chosen, onChoose }) {
  const cells = rows.map((row) => columns.map(({ value }) => value(row) ?? null));
  const memberships = rows.map((row) => [...new Set(groups(row))]);
  const order = rows.map((_, place) => place);
  const [body, summary] = [html("tbody"), note("")];
  const filter = html("input", { type: "search", placeholder: "Filter" });
  const more = html("button", { type: "button" }, "Show more");
  let [group, matches] = [undefined, []];

  const spell = (place, at) => {
    const value = cells[place][at];
    return value === null ? "" : (columns[at].spell?.(value, rows[place]) ?? String(value));
  };

  function makeRow(place) {
    const [first, ...others] = columns.map((_, at) => spell(place, at));
    const button = html("button", { type: "button", tabindex: -1 }, first);
    const parts = [button, ...others].map((part, at) =>
      html("td", { class: columns[at].kind ?? "", dir: "auto" }, part),
    );
    const row = html("tr", { "aria-current": place === chosen }, parts);
    row.onclick = () => {
      for (const each of body.rows) each.ariaCurrent = each === row;
      button.focus();
      moveTabStop();
      onChoose((chosen = place));
    };
    return row;
  }

  function moveTabStop() {
    const stop = body.querySelector("[aria-current=true]") ?? body.rows[0];
    for (const row of body.rows) row.querySelector("button").tabIndex = row === stop ? 0 : -1;
  }

  function showMore() {
    body.append(...matches.slice(body.rows.length, body.rows.length + PAGE_ROWS).map(makeRow));
    more.hidden = body.rows.length === matches.length;
    moveTabStop();
  }

  function redraw() {
    const sought = filter.value.trim().toLowerCase();
    const holds = (cell) => typeof cell === "string" && cell.toLowerCase().includes(sought);
    matches = order.filter(
      (place) =>
        (group === undefined || memberships[place].includes(group)) &&
        (!sought || cells[place].some(holds)),
    );
    const some = matches.length < rows.length ? `${matches.length.toLocaleString("en")} of ` : "";
    summary.textContent = some + count(rows.length, noun);
    body.replaceChildren();
    body.closest(".scroll").scrollTop = 0;
    showMore();
  }

  const heads = columns.map(({ name, kind = "" }, at) => {
    const head = html("th", { class: kind, scope: "col" }, html("button", { type: "button" }, name));
    head.onclick = () => {
      // Numbers start with the largest, and words with A.
      const numeric = cells.some((row) => typeof row[at] === "number");
      const down = head.ariaSort ? head.ariaSort === "ascending" : numeric;
      for (const each of heads) each.ariaSort = null;
      head.ariaSort = down ? "descending" : "ascending";
      order.sort((a, b) => compareCells(cells[a][at], cells[b][at], down ? -1 : 1));
      redraw();
    };
    return head;
  });

  body.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const next = event.target.closest("tr").sectionRowIndex + step;
    if (next === body.rows.length) showMore();
    body.rows[next]?.click();
  };
  filter.ariaLabel = `Filter the ${noun}s`;
  filter.oninput = redraw;
  more.onclick = showMore;
  const buttons = groupButtons(memberships, (pressed) => {
    group = pressed;
    redraw();
  });
  const element = html(
    "div",
    { class: "browser stack", role: "group", "aria-label": `All ${noun}s` },
    html("div", { class: "groups" }, buttons, rows.length > 5 && filter),
    scrolling(html("table", {}, html("thead", {}, html("tr", {}, heads)), body)),
    html("div", { class: "groups" }, summary, more),
  );
  redraw();
  return element;
}
