// How long the latest starts took, and where the time went.

import { h, show, svg } from "../../widgets/dom.js";
import { clock, duration, number } from "../../widgets/format.js";
import { empty, table } from "../../widgets/parts.js";
import { scatter } from "../../widgets/scatter.js";
/** @import { Start } from "../../region/answers.js" */

const SERIES = ["Fork, same host", "Fork, other host", "Create", "Resume"];
/** @type {[name: string, of: (start: Start) => number][]} */
const PHASES = [
  ["commit", (it) => Math.max(it.totalMs - it.waitMs - it.restoreMs - it.handshakeMs, 0)],
  ["wait", (it) => it.waitMs],
  ["restore", (it) => it.restoreMs],
  ["handshake", (it) => it.handshakeMs],
];

/**
 * A percentile, by the nearest-rank method.
 * @param {number[]} values At least one.
 * @param {number} percent
 */
export function percentile(values, percent) {
  return values.toSorted((a, b) => a - b)[Math.ceil((values.length * percent) / 100) - 1];
}

/** @param {Start} start */
function seriesOf({ kind, placement }) {
  return { fork: placement === "other-host" ? 1 : 0, create: 2, resume: 3 }[kind];
}

export class Latency {
  element = h("div", { class: "latency" });
  /** @type {Start[] | undefined} */
  #starts;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    addEventListener("resize", () => this.#starts && this.set(this.#starts), { signal });
  }

  /** @param {Start[]} starts Oldest first. */
  set(starts) {
    this.#starts = starts;
    if (starts.length === 0)
      return show(this.element, empty("Nothing has started since this gateway did"));
    const points = starts.map((start) => ({
      time: Date.parse(start.at),
      ms: start.totalMs,
      series: seriesOf(start),
      label: `${SERIES[seriesOf(start)]}: ${duration(start.totalMs)}, at ${clock(start.at)}`,
    }));
    const rows = SERIES.flatMap((name, series) => {
      const own = starts.filter((start) => seriesOf(start) === series);
      if (own.length === 0) return [];
      const times = [50, 95].map((percent) =>
        duration(
          percentile(
            own.map((it) => it.totalMs),
            percent,
          ),
        ),
      );
      return [
        [
          h("span", { class: `key series-${series}` }, name),
          number(own.length),
          ...times,
          shares(own),
        ],
      ];
    });
    const legend = h(
      "span",
      {},
      ...PHASES.map(([name], at) => h("span", { class: `key phase-${at}` }, name)),
    );
    show(
      this.element,
      scatter(points, this.element.clientWidth),
      table(["Start", "Count", "Median", "p95", legend], rows),
    );
  }
}

/**
 * A bar of each phase's share of the mean.
 * @param {Start[]} starts
 */
function shares(starts) {
  const means = PHASES.map(
    ([, of]) => starts.reduce((sum, start) => sum + of(start), 0) / starts.length,
  );
  let x = 0;
  const parts = means.map((width, at) => {
    const title = svg("title", {}, `${PHASES[at][0]}: ${duration(width)} on average`);
    const part = svg("rect", { x, width, height: 1, class: `phase-${at}` }, title);
    x += width;
    return part;
  });
  return svg(
    "svg",
    { class: "shares", viewBox: `0 0 ${x} 1`, preserveAspectRatio: "none" },
    ...parts,
  );
}
