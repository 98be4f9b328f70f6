// A grid of characters with a cursor, and the lines that have scrolled off it.

import { PLAIN } from "./style.js";
/** @import { Style } from "./style.js" */

export const MAX_SCROLLBACK = 2000;
/** The limit on a character with its combining marks, in UTF-16 units. */
const MAX_CELL = 16;

/** @typedef {Readonly<{text: string, style: Style, wide?: boolean}>} Cell A wide character's right half has no text. */

export class Line {
  /** @type {Cell[]} Cells past the end are `blank`, so erasing costs the same at any width. */
  cells = [];
  changed = true;

  /** @param {Cell} blank */
  constructor(blank) {
    this.blank = blank;
  }

  /**
   * Makes `column` exist, and blanks a wide character that lies across its left edge.
   * @param {number} column
   */
  cut(column) {
    while (this.cells.length < column) this.cells.push(this.blank);
    if (this.cells[column]?.text === "")
      this.cells.fill(this.blank, Math.max(column - 1, 0), column + 1);
    this.changed = true;
  }

  /** @param {number} width */
  truncate(width) {
    if (this.cells.length <= width) return;
    this.cut(width);
    this.cells.length = width;
  }

  toString() {
    return this.cells
      .map((cell) => cell.text)
      .join("")
      .trimEnd();
  }
}

export class Screen {
  /** @type {Line[]} */
  lines = [];
  /** @type {Line[]} Oldest first. */
  scrollback = [];
  row = 0;
  /** After the last column is written, this equals `columns` until the next character wraps. */
  column = 0;
  rows = 0;
  columns = 0;
  /** The rows that scroll are from `top` to before `bottom`. */
  top = 0;
  bottom = 0;
  style = PLAIN;
  saved = { row: 0, column: 0, style: PLAIN };
  #keepsScrollback;

  /**
   * @param {number} columns
   * @param {number} rows
   * @param {boolean} keepsScrollback
   */
  constructor(columns, rows, keepsScrollback) {
    this.#keepsScrollback = keepsScrollback;
    this.resize(columns, rows);
  }

  /**
   * Resizes the screen. Lines are cut, and not wrapped again.
   * @param {number} columns
   * @param {number} rows
   */
  resize(columns, rows) {
    const above = Math.max(this.row + 1 - rows, 0);
    this.#remember(this.lines.splice(0, above));
    this.lines = [...this.lines, ...this.#blankLines(rows)].slice(0, rows);
    for (const line of this.lines) line.truncate(columns);
    Object.assign(this, { columns, rows, top: 0, bottom: rows });
    this.moveTo(this.row - above, this.column);
  }

  /**
   * @param {number} row
   * @param {number} column
   */
  moveTo(row, column) {
    this.row = Math.max(0, Math.min(row, this.rows - 1));
    this.column = Math.max(0, Math.min(column, this.columns - 1));
  }

  /**
   * Moves the cursor up or down, and stops at a margin.
   * @param {number} rows
   */
  moveBy(rows) {
    const first = this.row >= this.top ? this.top : 0;
    const last = this.row < this.bottom ? this.bottom - 1 : this.rows - 1;
    this.moveTo(Math.max(first, Math.min(this.row + rows, last)), this.column);
  }

  /**
   * @param {string} text
   * @param {number} width 1 or 2.
   * @param {{wraps: boolean, inserts: boolean}} modes
   */
  put(text, width, { wraps, inserts }) {
    if (this.column + width > this.columns) {
      if (wraps) this.feedLine();
      this.column = wraps ? 0 : this.columns - width;
    }
    if (inserts) this.insertCells(width);
    const { column, style } = this;
    const line = this.lines[this.row];
    line.cut(column);
    line.cut(column + width);
    line.cells[column] = { text, style, wide: width === 2 };
    if (width === 2) line.cells[column + 1] = { text: "", style };
    this.column += width;
  }

  /** @param {string} mark */
  combine(mark) {
    const line = this.lines[this.row];
    const at = this.column - (line.cells[this.column - 1]?.text === "" ? 2 : 1);
    const cell = line.cells[at];
    if (!cell || cell.text.length + mark.length > MAX_CELL) return;
    line.cells[at] = { ...cell, text: cell.text + mark };
    line.changed = true;
  }

  feedLine() {
    if (this.row === this.bottom - 1) this.scrollUp(1);
    this.moveBy(1);
  }

  reverseLine() {
    if (this.row === this.top) this.insertLines(this.top, 1);
    this.moveBy(-1);
  }

  /** @param {number} count */
  scrollUp(count) {
    const gone = this.deleteLines(this.top, count);
    if (this.top === 0) this.#remember(gone);
  }

  /**
   * @param {number} row
   * @param {number} count
   */
  deleteLines(row, count) {
    if (row < this.top || row >= this.bottom) return [];
    const gone = this.lines.splice(row, Math.min(count, this.bottom - row));
    this.lines.splice(this.bottom - gone.length, 0, ...this.#blankLines(gone.length));
    return gone;
  }

  /**
   * @param {number} row
   * @param {number} count
   */
  insertLines(row, count) {
    if (row < this.top || row >= this.bottom) return;
    const fresh = this.#blankLines(Math.min(count, this.bottom - row));
    this.lines.splice(row, 0, ...fresh);
    this.lines.splice(this.bottom, fresh.length);
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  eraseLines(from, to) {
    this.lines.splice(from, to - from, ...this.#blankLines(to - from));
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  eraseCells(from, to) {
    const line = this.lines[this.row];
    line.cut(from);
    if (to >= this.columns) {
      line.cells.length = from;
      line.blank = this.#blank();
    } else {
      line.cut(to);
      line.cells.fill(this.#blank(), from, to);
    }
  }

  /** @param {number} count */
  insertCells(count) {
    const line = this.lines[this.row];
    line.cut(this.column);
    line.cells.splice(this.column, 0, ...Array(Math.min(count, this.columns)).fill(this.#blank()));
    line.truncate(this.columns);
  }

  /** @param {number} count */
  deleteCells(count) {
    const line = this.lines[this.row];
    line.cut(this.column);
    line.cut(Math.min(this.column + count, this.columns));
    line.cells.splice(this.column, count);
  }

  /** @returns {Cell} */
  #blank() {
    const { background } = this.style;
    return { text: " ", style: background ? { background } : PLAIN };
  }

  /** @param {number} count */
  #blankLines(count) {
    const blank = this.#blank();
    return Array.from({ length: count }, () => new Line(blank));
  }

  /** @param {Line[]} lines */
  #remember(lines) {
    if (!this.#keepsScrollback) return;
    this.scrollback.push(...lines);
    while (this.scrollback.length > MAX_SCROLLBACK) this.scrollback.shift();
  }
}
