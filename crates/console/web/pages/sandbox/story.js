// A sandbox's story, a page at a time. The latest page follows new lines.

import { hasStatus, poll } from "../../region/api.js";
import { arrange, h, show } from "../../widgets/dom.js";
import { date, dayAndClock, duration, reason } from "../../widgets/format.js";
import { button, card, choice, empty, errorMessage, toneOf } from "../../widgets/parts.js";
/** @import { Line, Story } from "../../region/answers.js" */
/** @import { PageContext } from "../context.js" */

const REFRESH_MS = 3000;

export class StoryCard {
  /** @type {Story} */
  #story = { lines: [], omitted: 0, unreachable: [] };
  /** @type {Map<string, HTMLElement>} The rows by their line's JSON, so that each is made once. */
  #rows = new Map();
  /** The time before which lines are shown. It is empty on the latest page. */
  #before = "";
  #lines = h("div", { class: "story", role: "log", tabindex: 0 });
  #kind = choice("Lines", [
    ["", "All lines"],
    ["lifecycle", "Lifecycle"],
    ["command", "Commands"],
    ["console", "Console"],
  ]);
  #earlier = button("Earlier", () => this.#turnTo(this.#story.lines[0].at));
  #latest = button("Latest", () => this.#turnTo(""));
  #gaps = h("div");
  element = card("Story", h("div", {}, this.#gaps, this.#lines), this.#earlier, this.#latest, this.#kind);

  /**
   * @param {PageContext} context
   * @param {string} path
   */
  constructor({ session: { api }, signal, reporter }, path) {
    this.#earlier.hidden = this.#latest.hidden = true;
    this.#kind.addEventListener("change", () => this.#draw());
    let isForbidden = false;
    let completeQuery = "";
    const load = async () => {
      const query = this.#before && `?${new URLSearchParams({ before: this.#before })}`;
      if (isForbidden || (query && query === completeQuery)) return;
      try {
        this.#story = await api.get(path + query, signal);
        // An earlier page does not change once every source has answered for it.
        completeQuery = this.#story.unreachable.length === 0 ? query : "";
        this.#draw();
      } catch (error) {
        isForbidden = hasStatus(error, 403);
        if (!isForbidden && !hasStatus(error, 404)) throw error;
        show(this.#lines, empty("No story", reason(error)));
      }
    };
    this.refresh = poll(REFRESH_MS, signal, load, reporter());
  }

  /** @param {string} before */
  #turnTo(before) {
    this.#before = before;
    this.refresh();
  }

  #draw() {
    const { lines, omitted, unreachable } = this.#story;
    const box = this.#lines;
    const kind = this.#kind.value;
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    const wanted = lines.filter((line) => !kind || line.kind === kind);
    const old = this.#rows;
    this.#rows = new Map();
    for (const line of wanted) {
      const json = JSON.stringify(line);
      const key = this.#rows.has(json) ? json + this.#rows.size : json;
      this.#rows.set(key, old.get(key) ?? row(line));
    }
    arrange(box, wanted.length > 0 ? [...this.#rows.values()] : [empty("No such lines")]);
    const gaps = `Lines may be missing: ${unreachable.join(" and ")} did not answer`;
    show(this.#gaps, unreachable.length > 0 && errorMessage(new Error(gaps)));
    if (follows) box.scrollTop = box.scrollHeight;
    this.#earlier.hidden = omitted === 0 || lines.length === 0;
    this.#latest.hidden = !this.#before;
  }
}

/** @param {Line} line */
function row({
  at,
  kind,
  event,
  text,
  workerID,
  parentID,
  epoch,
  requestID,
  durationMs,
  exitCode,
}) {
  const origin = [
    date(at),
    `run ${epoch}`,
    parentID && `parent ${parentID}`,
    requestID && `request ${requestID}`,
  ];
  return h(
    "div",
    { class: `line ${kind}` },
    h("time", { datetime: at, title: origin.filter(Boolean).join("\n") }, dayAndClock(at)),
    h("span", { class: `what ${toneOf(event ?? "")}` }, (event ?? kind).replace("_", " ")),
    h("span", { class: "text" }, text),
    h(
      "span",
      {},
      !!exitCode && h("span", { class: "bad" }, `exit ${exitCode} `),
      durationMs !== null && duration(durationMs),
    ),
    h("span", {}, workerID),
  );
}
