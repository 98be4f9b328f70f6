// A sandbox's story, a page at a time. The latest page follows new lines.

import { isRefusal, poll } from "../../region/api.js";
import { h, show } from "../../widgets/dom.js";
import { date, dayAndClock, duration, reason } from "../../widgets/format.js";
import { button, card, choice, empty, toneOf } from "../../widgets/parts.js";
/** @import { Line, Story } from "../../region/answers.js" */
/** @import { Visit } from "../visit.js" */

const REFRESH_MS = 3000;

export class StoryCard {
  /** @type {Story} */
  #story = { lines: [], omitted: 0 };
  /** Empty on the latest page. */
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
  element = card("Story", this.#lines, this.#earlier, this.#latest, this.#kind);

  /**
   * @param {Visit} visit
   * @param {string} path
   */
  constructor({ session: { api }, signal, reporter }, path) {
    this.#earlier.hidden = this.#latest.hidden = true;
    this.#kind.addEventListener("change", () => this.#draw());
    let isForbidden = false;
    const look = async () => {
      if (isForbidden) return;
      try {
        const query = this.#before && `?${new URLSearchParams({ before: this.#before })}`;
        this.#story = await api.get(path + query, signal);
        this.#draw();
      } catch (error) {
        isForbidden = isRefusal(error, 403);
        if (!isForbidden && !isRefusal(error, 404)) throw error;
        show(this.#lines, empty("No story", reason(error)));
      }
    };
    this.refresh = poll(REFRESH_MS, signal, look, reporter());
  }

  /** @param {string} before */
  #turnTo(before) {
    this.#before = before;
    this.refresh();
  }

  #draw() {
    const { lines, omitted } = this.#story;
    const [box, kind] = [this.#lines, this.#kind.value];
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    const wanted = lines.filter((line) => !kind || line.kind === kind);
    show(box, ...wanted.map(row), wanted.length === 0 && empty("No such lines"));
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
