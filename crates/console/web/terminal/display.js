// Draws an emulator's lines as text nodes, and takes the keyboard for it.

import { arrange, h } from "../widgets/dom.js";
import { Emulator } from "./emulator.js";
import { pasted, pressed } from "./keys.js";
import { PLAIN } from "./style.js";
/** @import { Cell, Line } from "./screen.js" */

const MAX_COLUMNS = 400;
const MAX_ROWS = 200;
/** How much of a frame drawing the scrollback may take. The rest waits for the next frame. */
const DRAW_WITHIN_MS = 10;

export class Display {
  #ruler = h("div", { class: "ruler", "aria-hidden": "true" }, "0".repeat(100));
  #lines = h("div", { class: "lines" });
  #keyboard = h("textarea", {
    "aria-label": "Terminal",
    autocapitalize: "off",
    spellcheck: "false",
  });
  #scroller = h("div", { class: "scroller" }, this.#lines);
  element = h("div", { class: "terminal" }, this.#ruler, this.#scroller, this.#keyboard);
  /** @type {WeakMap<Line, HTMLElement>} */
  #drawn = new WeakMap();
  /** @type {Line | undefined} */
  #cursorLine;
  #isDue = false;
  #emulator;

  /**
   * @param {{typed(text: string): void, resized(): void}} listener
   * @param {AbortSignal} signal
   */
  constructor({ typed, resized }, signal) {
    const emulator = (this.#emulator = new Emulator(80, 24, typed));
    const keyboard = this.#keyboard;
    const send = (/** @type {string} */ text) => {
      this.#scroller.scrollTop = this.#scroller.scrollHeight;
      typed(text);
    };
    const sendText = () => {
      send(keyboard.value);
      keyboard.value = "";
    };
    keyboard.addEventListener("keydown", (event) => {
      const text = !event.isComposing && pressed(event, emulator.modes.applicationKeys);
      if (!text) return;
      event.preventDefault();
      send(text);
    });
    keyboard.addEventListener("input", (event) => event.isComposing || sendText());
    keyboard.addEventListener("compositionend", sendText);
    keyboard.addEventListener("paste", (event) => {
      event.preventDefault();
      send(pasted(event.clipboardData?.getData("text") ?? "", emulator.modes.bracketsPaste));
    });
    this.element.addEventListener("click", () => getSelection()?.isCollapsed && this.focus());
    const observer = new ResizeObserver(() => this.#fit() && resized());
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  get size() {
    this.#fit();
    const { columns, rows } = this.#emulator.screen;
    return { cols: columns, rows };
  }

  focus() {
    this.#keyboard.focus({ preventScroll: true });
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    this.#emulator.write(bytes);
    this.#drawSoon();
  }

  /** Fits the emulator to its element, and returns whether its size has changed. */
  #fit() {
    const { width, height } = this.#ruler.getBoundingClientRect();
    if (!width) return false;
    const columns = Math.min(Math.floor((100 * this.#scroller.clientWidth) / width), MAX_COLUMNS);
    const rows = Math.min(Math.floor(this.#scroller.clientHeight / height), MAX_ROWS);
    const { screen } = this.#emulator;
    if (columns < 2 || rows < 2 || (columns === screen.columns && rows === screen.rows))
      return false;
    this.#emulator.resize(columns, rows);
    this.#drawSoon();
    return true;
  }

  #drawSoon() {
    if (!this.#isDue) requestAnimationFrame(() => this.#draw());
    this.#isDue = true;
  }

  #draw() {
    this.#isDue = false;
    const { screen, modes } = this.#emulator;
    const scroller = this.#scroller;
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    if (this.#cursorLine) this.#cursorLine.changed = true;
    this.#cursorLine = screen.lines[screen.row];
    this.#cursorLine.changed = true;
    const cursor = modes.showsCursor ? Math.min(screen.column, screen.columns - 1) : -1;
    const deadline = performance.now() + DRAW_WITHIN_MS;
    const elements = [];
    for (const line of [...screen.scrollback, ...screen.lines].reverse()) {
      let element = this.#drawn.get(line);
      if (!element || line.changed) {
        if (elements.length >= screen.rows && performance.now() > deadline) {
          this.#drawSoon();
          break;
        }
        element = drawn(line, line === this.#cursorLine ? cursor : -1);
        this.#drawn.set(line, element);
        line.changed = false;
      }
      elements.push(element);
    }
    arrange(this.#lines, elements.reverse());
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  }
}

/**
 * @param {Line} line
 * @param {number} cursor The cursor's column, or -1.
 */
function drawn({ cells, blank }, cursor) {
  const element = h("div");
  element.style.background = blank.style.background ?? "";
  const count = Math.max(cells.length, cursor + 1);
  for (let at = 0; at < count;) {
    const first = cells[at] ?? blank;
    const isCursor = at === cursor;
    let text = first.text;
    for (at++; at < count && at !== cursor && !isCursor && !first.wide; at++) {
      const cell = cells[at] ?? blank;
      if (cell.style !== first.style || cell.wide) break;
      text += cell.text;
    }
    const isBare = first.style === PLAIN && blank.style === PLAIN && !first.wide && !isCursor;
    element.append(isBare ? text : styled({ ...first, text }, isCursor));
  }
  return element;
}

/**
 * @param {Cell} cell
 * @param {boolean} cursor
 */
function styled({ text, style, wide }, cursor) {
  const {
    foreground = "var(--terminal-text)",
    background = "var(--terminal)",
    inverse,
    ...rest
  } = style;
  const classes = Object.entries({ ...rest, wide, cursor }).flatMap(([name, on]) =>
    on ? name : [],
  );
  const span = h("span", { class: classes.join(" ") }, text);
  span.style.color = inverse ? background : foreground;
  span.style.background = inverse ? foreground : background;
  return span;
}
