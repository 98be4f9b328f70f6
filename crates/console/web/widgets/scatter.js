// Durations over time, on a logarithmic scale.

import { svg } from "./dom.js";
import { clock, duration } from "./format.js";

const HEIGHT = 250;
const LEFT = 64;
const RIGHT = 36;
const TOP = 14;
const BOTTOM = 30;
const TIME_TICKS = 5;

/**
 * @param {{time: number, ms: number, series: number, label: string}[]} points Oldest first; at least one.
 * @param {number} width
 */
export function scatter(points, width) {
  const values = points.map(({ ms }) => Math.max(ms, 1));
  const ticks = ticksAround(Math.min(...values), Math.max(...values));
  const [low, high] = [ticks[0], ticks[ticks.length - 1]].map(Math.log);
  const end = points[points.length - 1].time + 1000;
  const start = Math.min(points[0].time - 1000, end - 10e3);
  const x = (/** @type {number} */ time) =>
    LEFT + ((time - start) / (end - start)) * (width - LEFT - RIGHT);
  const y = (/** @type {number} */ ms) =>
    TOP + ((high - Math.log(ms)) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const levels = ticks.flatMap((ms) => [
    svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(ms), y2: y(ms) }),
    svg("text", { x: LEFT - 10, y: y(ms) + 4, "text-anchor": "end" }, duration(ms)),
  ]);
  const times = Array.from({ length: TIME_TICKS }, (_, at) => {
    const time = start + ((end - start) * at) / (TIME_TICKS - 1);
    return svg("text", { x: x(time), y: HEIGHT - 8, "text-anchor": "middle" }, clock(time));
  });
  const dots = points.map(({ time, series, label }, at) =>
    svg(
      "circle",
      { cx: x(time), cy: y(values[at]), r: 4, class: `series-${series}` },
      svg("title", {}, label),
    ),
  );
  const attributes = { class: "scatter", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img" };
  return svg(
    "svg",
    { ...attributes, "aria-label": "How long each start took" },
    ...levels,
    ...times,
    ...dots,
  );
}

/**
 * The ticks of the series 1, 2, 5, 10, 20… from just under `least` to just over `most`.
 * @param {number} least
 * @param {number} most
 */
function ticksAround(least, most) {
  const all = Array.from({ length: 27 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3));
  return all.filter((_, at) => (all[at + 1] ?? Infinity) > least && (all[at - 1] ?? 0) <= most);
}
