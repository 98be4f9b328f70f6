// What each control and sequence does: the part of xterm that shells, pagers and editors use.
// It has no titles, links or clipboard, and its replies never repeat what the guest said.

import { Parser } from "./parser.js";
import { Screen } from "./screen.js";
import { PLAIN, restyled } from "./style.js";

const TAB = 8;
/** What the characters from the backquote to the tilde stand for after `ESC ( 0`. */
const LINE_DRAWING = "◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·";
const COMBINING = /[\p{Mn}\p{Me}]/u;
/** Characters that are dropped, which include those that reorder text. */
const INVISIBLE = /[\p{Cf}\p{Zl}\p{Zp}]/u;
const WIDE =
  /[\p{Emoji_Presentation}\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff01-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}]/u;

const USUAL_MODES = {
  wraps: true,
  inserts: false,
  showsCursor: true,
  applicationKeys: false,
  bracketsPaste: false,
  drawsLines: false,
};

export class Emulator {
  modes = { ...USUAL_MODES };
  #main;
  #reply;
  #decoder = new TextDecoder();
  #parser = new Parser(this);
  #last = " ";

  /**
   * @param {number} columns At least 2.
   * @param {number} rows
   * @param {(text: string) => void} reply Takes the answers to the program's questions.
   */
  constructor(columns, rows, reply) {
    this.#main = new Screen(columns, rows, true);
    this.#reply = reply;
    this.screen = this.#main;
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    this.#parser.feed(this.#decoder.decode(bytes, { stream: true }));
  }

  /**
   * @param {number} columns
   * @param {number} rows
   */
  resize(columns, rows) {
    for (const screen of new Set([this.#main, this.screen])) screen.resize(columns, rows);
  }

  /** @param {string} character */
  print(character) {
    let width = 1;
    if (character > "\xff") {
      if (COMBINING.test(character)) return this.screen.combine(character);
      if (INVISIBLE.test(character)) return;
      if (WIDE.test(character)) width = 2;
    } else if (this.modes.drawsLines) {
      character = LINE_DRAWING[character.charCodeAt(0) - 0x60] ?? character;
    }
    this.#last = character;
    this.screen.put(character, width, this.modes);
  }

  /** @param {string} control */
  control(control) {
    const { screen } = this;
    const { row, column, columns } = screen;
    if (control === "\b") screen.moveTo(row, Math.min(column, columns - 1) - 1);
    else if (control === "\t") screen.moveTo(row, column - (column % TAB) + TAB);
    else if (control === "\r") screen.moveTo(row, 0);
    else if ("\n\v\f".includes(control)) screen.feedLine();
  }

  /** @param {string} name */
  escape(name) {
    const { screen } = this;
    const { row, column, style, saved } = screen;
    switch (name) {
      case "7":
        screen.saved = { row, column, style };
        return;
      case "8":
        screen.style = saved.style;
        return screen.moveTo(saved.row, saved.column);
      case "D":
        return screen.feedLine();
      case "E":
        screen.column = 0;
        return screen.feedLine();
      case "M":
        return screen.reverseLine();
      case "(0":
      case "(B":
        this.modes.drawsLines = name === "(0";
        return;
      case "c":
        this.modes = { ...USUAL_MODES };
        this.screen = this.#main = new Screen(screen.columns, screen.rows, true);
    }
  }

  /**
   * @param {string} name
   * @param {number[][]} parameters
   */
  sequence(name, parameters) {
    const { screen } = this;
    const { row, rows, columns } = screen;
    const column = Math.min(screen.column, columns - 1);
    const numbers = parameters.map(([number]) => number);
    const [first, second] = numbers;
    const count = first || 1;
    switch (name) {
      case "A":
        return screen.moveBy(-count);
      case "B":
        return screen.moveBy(count);
      case "C":
        return screen.moveTo(row, column + count);
      case "D":
        return screen.moveTo(row, column - count);
      case "E":
        return screen.moveTo(row + count, 0);
      case "F":
        return screen.moveTo(row - count, 0);
      case "G":
      case "`":
        return screen.moveTo(row, count - 1);
      case "d":
        return screen.moveTo(count - 1, column);
      case "H":
      case "f":
        return screen.moveTo(count - 1, (second || 1) - 1);
      case "Z":
        return screen.moveTo(row, (Math.ceil(column / TAB) - count) * TAB);
      case "J":
        if (first === 3) return void screen.scrollback.splice(0);
        screen.eraseLines(first === 0 ? row + 1 : 0, first === 1 ? row : rows);
        return this.#eraseInLine(first, column);
      case "K":
        return this.#eraseInLine(first, column);
      case "X":
        return screen.eraseCells(column, column + count);
      case "@":
        return screen.insertCells(count);
      case "P":
        return screen.deleteCells(count);
      case "L":
        screen.column = 0;
        return screen.insertLines(row, count);
      case "M":
        screen.column = 0;
        return void screen.deleteLines(row, count);
      case "S":
        return screen.scrollUp(count);
      case "T":
        return screen.insertLines(screen.top, count);
      case "b":
        for (let left = Math.min(count, columns); left > 0; left--) this.print(this.#last);
        return;
      case "m":
        screen.style = restyled(screen.style, parameters);
        return;
      case "r":
        return this.#setMargins(count - 1, Math.min(second || rows, rows));
      case "s":
        return this.escape("7");
      case "u":
        return this.escape("8");
      case "h":
      case "l":
        if (numbers.includes(4)) this.modes.inserts = name === "h";
        return;
      case "?h":
      case "?l":
        return new Set(numbers).forEach((mode) => this.#setMode(mode, name === "?h"));
      case "!p":
        this.modes = { ...USUAL_MODES };
        return void Object.assign(screen, { style: PLAIN, top: 0, bottom: rows });
      case "c":
        return this.#reply("\x1b[?1;2c");
      case "n":
        if (first === 5) this.#reply("\x1b[0n");
        if (first === 6) this.#reply(`\x1b[${row + 1};${column + 1}R`);
    }
  }

  /**
   * @param {number} part 0 is from the cursor on, 1 is up to it, and 2 is both.
   * @param {number} column
   */
  #eraseInLine(part, column) {
    this.screen.eraseCells(part === 0 ? column : 0, part === 1 ? column + 1 : Infinity);
  }

  /**
   * @param {number} top
   * @param {number} bottom
   */
  #setMargins(top, bottom) {
    if (bottom - top < 2) return;
    Object.assign(this.screen, { top, bottom });
    this.screen.moveTo(0, 0);
  }

  /**
   * @param {number} mode
   * @param {boolean} on
   */
  #setMode(mode, on) {
    if (mode === 1) this.modes.applicationKeys = on;
    else if (mode === 7) this.modes.wraps = on;
    else if (mode === 25) this.modes.showsCursor = on;
    else if (mode === 2004) this.modes.bracketsPaste = on;
    else if ([47, 1047, 1049].includes(mode)) {
      const { columns, rows, row, column } = this.screen;
      this.screen = on ? new Screen(columns, rows, false) : this.#main;
      if (on) this.screen.moveTo(row, column);
    }
  }
}
