// The team's fork tree, as rows that follow the sandbox list.

import { MAX_INDENT, branches, descendantsOf } from "../region/family.js";
import { matcher, stateOf, textOf } from "../region/search.js";
import { h, svg } from "./dom.js";
import { counted, number } from "./format.js";
import { addressOf, badge, chips, empty, toneOf } from "./parts.js";
import { ROW_PX, Rows } from "./rows.js";
/** @import { Branch } from "../region/family.js" */
/** @import { SandboxList } from "../region/sandbox-list.js" */

const INDENT_PX = 22;
const BEND_PX = 9;

export class ForkTree {
  /** @type {Set<string>} */
  #folded = new Set();
  #search = "";
  #sandboxList;
  /** @type {Rows<Branch>} */
  #rows;

  /**
   * @param {SandboxList} sandboxList
   * @param {AbortSignal} signal
   */
  constructor(sandboxList, signal) {
    this.#sandboxList = sandboxList;
    this.#rows = new Rows(
      {
        name: "Forks",
        titles: ["Sandbox", "Metadata", "Worker", "State"],
        key: ({ id }) => id,
        address: ({ id }) => addressOf(id),
        cells: (branch) => this.#cells(branch),
        branch: ({ id, generation, children }) => ({
          "aria-level": generation + 1,
          "aria-expanded": children.length > 0 ? `${!this.#folded.has(id)}` : undefined,
        }),
      },
      signal,
    );
    this.element = this.#rows.element;
    this.element.addEventListener("click", (event) => {
      const id = /** @type {Element} */ (event.target)
        .closest("[data-folds]")
        ?.getAttribute("data-folds");
      if (!id) return;
      event.preventDefault();
      this.#fold(id, !this.#folded.has(id));
    });
    this.element.addEventListener("keydown", ({ key }) => {
      const { current } = this.#rows;
      if (current && (key === "ArrowLeft" || key === "ArrowRight"))
        this.#fold(current.id, key === "ArrowLeft");
    });
    sandboxList.watch(signal, () => this.#draw());
  }

  /** @param {string} search */
  narrow(search) {
    this.#search = search;
    this.#folded.clear();
    this.#draw();
    this.#rows.moveTo(0);
  }

  /**
   * @param {string} id
   * @param {boolean} folds
   */
  #fold(id, folds) {
    if (folds) this.#folded.add(id);
    else this.#folded.delete(id);
    this.#draw();
  }

  #draw() {
    const matches = matcher(this.#search);
    const descendants = this.#search
      ? descendantsOf(this.#sandboxList, this.#search.trim())
      : new Set();
    const rows = branches(
      this.#sandboxList,
      (sandbox) => descendants.has(sandbox.sandboxID) || matches(textOf(sandbox)),
      this.#folded,
    );
    const notice = this.#search
      ? empty("Nothing matches")
      : empty("No sandboxes", "Forks appear as they are made.");
    this.#rows.set(rows, this.#sandboxList.state === "live" && notice);
  }

  /** @param {Branch} branch */
  #cells(branch) {
    const { id, sandbox, children, generation } = branch;
    const state = sandbox
      ? stateOf(sandbox)
      : (this.#sandboxList.ancestors.get(id)?.state ?? "ended");
    const isFolded = this.#folded.has(id);
    const handle = {
      class: "fold",
      "data-folds": id,
      title: counted(children.length, "child", "children"),
    };
    const name = h(
      "span",
      { class: "branch" },
      rails(branch, state, children.length > 0 && !isFolded),
      h("span", { class: sandbox ? "id" : "id gone" }, id),
      children.length > 0 && h("span", handle, `${isFolded ? "+" : ""}${number(children.length)}`),
      generation > MAX_INDENT && h("small", {}, `generation ${number(generation)}`),
    );
    return [name, sandbox && chips(sandbox.metadata, 4), sandbox?.workerID, badge(state)];
  }
}

/**
 * @param {Branch} branch
 * @param {string} state
 * @param {boolean} isOpen
 */
function rails({ rails }, state, isOpen) {
  const x = (/** @type {number} */ indent) => indent * INDENT_PX + 6.5;
  const own = x(rails.length);
  const middle = ROW_PX / 2 + 0.5;
  const strokes = rails.map((continues, indent) => (continues ? `M${x(indent)} 0V${ROW_PX}` : ""));
  if (rails.length > 0) {
    strokes.push(
      `M${own - INDENT_PX} 0V${middle - BEND_PX}q0 ${BEND_PX} ${BEND_PX} ${BEND_PX}H${own}`,
    );
  }
  if (isOpen) strokes.push(`M${own} ${middle}V${ROW_PX}`);
  const dot = svg("circle", { cx: own, cy: middle, r: 4.5, class: toneOf(state) });
  const size = { width: own + 7, height: ROW_PX, "aria-hidden": "true" };
  return svg("svg", size, svg("path", { d: strokes.join("") }), dot);
}
