// The small pieces that pages share.

import { h, svg } from "./dom.js";
import { bytes, reason } from "./format.js";
/** @import { Child } from "./dom.js" */

/** @type {Record<string, string>} */
const TONES = {
  running: "good",
  answering: "good",
  leader: "good",
  live: "good",
  ready: "good",
  paused: "wary",
  draining: "wary",
  refusing: "wary",
  learner: "wary",
  reconnecting: "wary",
  rolled_back: "wary",
  memory_wait: "wary",
  silent: "bad",
  unreachable: "bad",
  worker_silent: "bad",
  capture_failed: "bad",
};

/** @param {string} state A state, or an event's name. */
export function toneOf(state) {
  return TONES[state] ?? "plain";
}

export function brand() {
  return h(
    "a",
    { class: "brand", href: "#/" },
    h("img", { src: "/console/icon.svg", alt: "" }),
    "Forkyard",
  );
}

/** @param {string} state */
export function badge(state) {
  return h("span", { class: `badge ${toneOf(state)}` }, state);
}

/**
 * @param {Child} title
 * @param {Child[]} beside
 */
export function heading(title, ...beside) {
  return h("header", { class: "heading" }, h("h1", {}, title), ...beside);
}

/**
 * @param {string} title
 * @param {Child} body
 * @param {Child[]} beside
 */
export function card(title, body, ...beside) {
  const head = h("header", {}, h("h2", {}, title), ...beside);
  return h("section", { class: "card", "aria-label": title }, head, body);
}

/**
 * @param {string} label
 * @param {string} value
 * @param {Child[]} notes
 */
export function tile(label, value, ...notes) {
  return h(
    "div",
    { class: "tile" },
    h("h3", {}, label),
    h("strong", {}, value),
    h("div", {}, ...notes),
  );
}

/**
 * @param {number} used
 * @param {number} all
 * @param {string} text
 */
export function meter(used, all, text, { warns = true } = {}) {
  const share = Math.min(used / (all || 1), 1);
  const fill = svg("rect", {
    width: `${100 * share}%`,
    height: "100%",
    class: warns && share > 0.9 && "bad",
  });
  const bar = svg(
    "svg",
    { role: "meter", "aria-valuenow": Math.round(100 * share), "aria-label": text },
    fill,
  );
  return h("span", { class: "meter" }, bar, h("span", {}, text));
}

/**
 * A size that may not have been measured.
 * @param {number | null | undefined} count
 */
export function measured(count) {
  return typeof count === "number" ? bytes(count) : h("span", { class: "plain" }, "unknown");
}

/**
 * @param {Child[]} titles
 * @param {Child[][]} rows
 */
export function table(titles, rows) {
  const head = h("tr", {}, ...titles.map((title) => h("th", { scope: "col" }, title)));
  const body = rows.map((cells) => h("tr", {}, ...cells.map((cell) => h("td", {}, cell))));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, ...body));
}

/**
 * @param {string} title
 * @param {Child[]} hint
 */
export function empty(title, ...hint) {
  return h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, ...hint));
}

/** @param {unknown} error */
export function errorMessage(error) {
  return h("p", { class: "trouble", role: "alert" }, reason(error));
}

/**
 * @param {string} label
 * @param {() => void} action
 */
export function button(label, action, kind = "") {
  const element = h("button", { type: "button", class: kind }, label);
  element.addEventListener("click", action);
  return element;
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} options
 */
export function choice(label, options) {
  return h(
    "select",
    { "aria-label": label },
    ...options.map(([value, text]) => h("option", { value }, text)),
  );
}

/**
 * A box whose text is kept in the address, so that going back finds it again.
 * @param {string} placeholder
 * @param {URLSearchParams} query
 * @param {() => void} changed
 */
export function searchBox(placeholder, query, changed) {
  const box = h("input", {
    type: "search",
    "aria-label": "Search",
    placeholder,
    spellcheck: "false",
  });
  box.value = query.get("q") ?? "";
  box.addEventListener("input", changed);
  box.addEventListener("blur", () => {
    const search = box.value && `?${new URLSearchParams({ q: box.value })}`;
    if (box.isConnected)
      history.replaceState(null, "", location.hash.split("?")[0] + search || "#");
  });
  return box;
}

/** @param {string} id */
export function addressOf(id) {
  return `#/sandboxes/${encodeURIComponent(id)}`;
}

/** @param {string} id */
export function sandboxLink(id) {
  return h("a", { class: "id", href: addressOf(id) }, id);
}

/** @param {Record<string, string>} metadata */
export function chips(metadata, most = Infinity) {
  const pairs = Object.entries(metadata).slice(0, most);
  const chip = (/** @type {[string, string]} */ [key, value]) =>
    h(
      "span",
      { class: "chip" },
      h("span", {}, `${key}=`),
      most < Infinity ? value.slice(0, 100) : value,
    );
  return h("span", { class: "chips" }, ...pairs.map(chip));
}
