// The times of the latest requests, split as the Server-Timing header gives them.

import { html, legend, svg } from "./dom.js";

const KEPT = 80;

function duration(milliseconds) {
  if (milliseconds === undefined) return "–";
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(1)} s`;
  return `${milliseconds.toFixed(milliseconds < 1 ? 2 : milliseconds < 100 ? 1 : 0)} ms`;
}

export class Latency {
  #timings = [];

  constructor(element) {
    this.element = element;
  }

  clear() {
    this.#timings = [];
    this.#draw();
  }

  add(timing) {
    this.#timings = [...this.#timings, timing].slice(-KEPT);
    this.#draw();
  }

  #quantile(part, level) {
    const sorted = this.#timings.map((timing) => timing[part]).sort((a, b) => a - b);
    return sorted[Math.ceil(level * sorted.length) - 1];
  }

  #draw() {
    const figures = {
      "Model, median": this.#quantile("compute", 0.5),
      "Queue, median": this.#quantile("queue", 0.5),
      "Round trip, median": this.#quantile("total", 0.5),
      "Round trip, p95": this.#quantile("total", 0.95),
    };
    const top = 1.25 * (this.#quantile("total", 0.95) || 1);
    const bars = this.#timings.map(({ total, queue, compute }, place) =>
      Object.entries({ rest: total, queue: compute + queue, compute }).map(([kind, reach]) => {
        const height = reach / top;
        return svg("rect", { class: kind, x: place, width: 0.75, y: 1 - height, height });
      }),
    );
    const frame = { viewBox: `0 0 ${KEPT} 1`, preserveAspectRatio: "none", "aria-hidden": true };
    this.element.replaceChildren(
      html(
        "dl",
        { class: "figures" },
        Object.entries(figures).map(([name, value]) =>
          html("div", {}, html("dt", {}, name), html("dd", {}, duration(value))),
        ),
      ),
      svg("svg", { class: "bars", ...frame }, bars),
      legend({ compute: "Model", queue: "Queue", rest: "Parsing, HTTP and network" }),
    );
  }
}
