// How the served answers compare with the actuals that have come in since.

import { byId, count, html, note, number } from "./dom.js";
import { table } from "./tables.js";

const spell = (score) => (typeof score === "number" ? number(score) : "");

function versionScores([version, { pairs, baselines = {}, validation, ...others }]) {
  const beside = [validation, ...Object.values(baselines)];
  const names = Object.keys(baselines).map((name) => `Baseline: ${name.replaceAll("_", " ")}`);
  const rows = Object.entries(others)
    .filter(([, score]) => typeof score === "number")
    .map(([name, score]) => [name, spell(score), ...beside.map((each) => spell(each[name]))]);
  return [
    html("h3", {}, `Version ${version}, on ${count(pairs, "actual")}`),
    table(["Score", "Live", "In validation", ...names], rows),
  ];
}

/** `live` has each version's scores. A service that keeps no record gives none. */
export function showLive(live) {
  byId("live").hidden = !live;
  const parts = Object.entries(live ?? {}).reverse().flatMap(versionScores);
  const none = note("No answer has an actual yet. Send actuals to /feedback, by the answers’ ids.");
  byId("live-scores").replaceChildren(...(parts.length ? parts : [none]));
}
