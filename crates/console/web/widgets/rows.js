// A list of any length that has elements only for the rows in view.

import { arrange, h, show } from "./dom.js";
/** @import { Child } from "./dom.js" */

/** A row's height, which must equal `--row` in the style sheet. */
export const ROW_PX = 36;
const OVERSCAN_ROWS = 6;

/**
 * @template Item
 * @typedef {object} Layout
 * @property {string} name The list's label. In lower case, it is the class that sets the columns.
 * @property {string[]} titles
 * @property {(item: Item) => string} key
 * @property {(item: Item) => Child[]} cells
 * @property {(item: Item) => string} address Where a click or Enter leads.
 * @property {(item: Item) => Record<string, string | number | undefined>} [branch]
 *   Gives a row's tree attributes, which makes the list a tree.
 */

/** @template Item */
export class Rows {
  /** @type {Item[]} */
  #items = [];
  /** @type {Map<string, HTMLElement>} */
  #drawn = new Map();
  #at = 0;
  #body = h("div", { class: "body", role: "rowgroup" });
  #notice = h("div");
  #layout;

  /**
   * @param {Layout<Item>} layout
   * @param {AbortSignal} signal
   */
  constructor(layout, signal) {
    this.#layout = layout;
    const titles = layout.titles.map((title) => h("div", { role: "columnheader" }, title));
    const attributes = {
      class: `rows ${layout.name.toLowerCase()}`,
      role: layout.branch ? "treegrid" : "grid",
      "aria-label": layout.name,
      tabindex: 0,
    };
    const head = h("div", { class: "row head", role: "row" }, ...titles);
    this.element = h("div", attributes, head, this.#body, this.#notice);
    this.element.addEventListener("scroll", () => this.#draw());
    this.element.addEventListener("keydown", (event) => this.#press(event));
    const observer = new ResizeObserver(() => this.#draw());
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  /** @returns {Item | undefined} */
  get current() {
    return this.#items[this.#at];
  }

  /**
   * Once the user has moved, the current row keeps its place on the screen as others come and go.
   * @param {Item[]} items
   * @param {Child} notice Shown if there are no items.
   */
  set(items, notice) {
    const { key } = this.#layout;
    const moved = (/** @type {number} */ from) => {
      const wanted = from > 0 && from < this.#items.length && key(this.#items[from]);
      const to = wanted ? items.findIndex((item) => key(item) === wanted) : -1;
      return to < 0 ? from : to;
    };
    const { scrollTop } = this.element;
    const first = Math.floor(scrollTop / ROW_PX);
    const shift = moved(first) - first;
    this.#at = Math.max(0, Math.min(moved(this.#at), items.length - 1));
    this.#items = items;
    this.#body.style.height = `${items.length * ROW_PX}px`;
    if (shift) this.element.scrollTop = scrollTop + shift * ROW_PX;
    this.element.setAttribute("aria-rowcount", `${items.length + 1}`);
    show(this.#notice, items.length === 0 && notice);
    this.#draw();
  }

  /** @param {number} index */
  moveTo(index) {
    this.#at = Math.max(0, Math.min(index, this.#items.length - 1));
    const { scrollTop, clientHeight } = this.element;
    const top = this.#at * ROW_PX;
    this.element.scrollTop = Math.min(top, Math.max(scrollTop, top + 2 * ROW_PX - clientHeight));
    this.#draw();
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const page = Math.floor(this.element.clientHeight / ROW_PX) - 1;
    /** @type {Record<string, number>} */
    const steps = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      Home: -Infinity,
      End: Infinity,
    };
    if (event.key in steps) this.moveTo(this.#at + steps[event.key]);
    else if (event.key === "Enter" && this.current)
      location.hash = this.#layout.address(this.current);
    else return;
    event.preventDefault();
  }

  #draw() {
    const { key, cells, address, branch } = this.#layout;
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(Math.floor(scrollTop / ROW_PX) - OVERSCAN_ROWS, 0);
    const inView = this.#items.slice(
      first,
      first + Math.ceil(clientHeight / ROW_PX) + 2 * OVERSCAN_ROWS,
    );
    const drawn = new Map();
    inView.forEach((item, offset) => {
      const attributes = {
        class: "row",
        role: "row",
        id: `row-${key(item)}`,
        href: address(item),
        tabindex: -1,
      };
      const row = this.#drawn.get(key(item)) ?? h("a", attributes);
      const index = first + offset;
      const states = {
        "aria-rowindex": index + 2,
        "aria-selected": index === this.#at,
        ...branch?.(item),
      };
      for (const [name, value] of Object.entries(states)) {
        if (value === undefined) row.removeAttribute(name);
        else row.setAttribute(name, `${value}`);
      }
      row.style.top = `${index * ROW_PX}px`;
      show(row, ...cells(item).map((cell) => h("div", { role: "gridcell" }, cell)));
      drawn.set(key(item), row);
    });
    this.#drawn = drawn;
    arrange(this.#body, [...drawn.values()]);
    this.element.setAttribute(
      "aria-activedescendant",
      this.current ? `row-${key(this.current)}` : "",
    );
  }
}
