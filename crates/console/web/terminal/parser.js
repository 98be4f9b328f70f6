// Splits a terminal's output into characters, controls and escape sequences. What it remembers
// between calls is bounded, whatever a guest sends.

/** The longest control sequence that is obeyed. */
const MAX_SEQUENCE = 256;
/** A title or other string is skipped. Past this length, it is assumed never to end. */
const MAX_STRING = 4096;
const MAX_PARAMETER = 65535;

/**
 * @typedef {object} Listener
 * @property {(character: string) => void} print
 * @property {(control: string) => void} control
 * @property {(name: string) => void} escape What followed ESC, such as `7` or `(0`.
 * @property {(name: string, parameters: number[][]) => void} sequence
 *   The name is all but the numbers, such as `H` or `?h`. A parameter has the parts between its colons.
 */

export class Parser {
  /** @type {"text" | "escape" | "sequence" | "string"} */
  #state = "text";
  #buffered = "";
  #length = 0;
  #listener;

  /** @param {Listener} listener */
  constructor(listener) {
    this.#listener = listener;
  }

  /** @param {string} text */
  feed(text) {
    for (const character of text) {
      if (character === "\x1b") this.#enter("escape");
      else if (character === "\x18" || character === "\x1a") this.#enter("text");
      else if (this.#state === "string") this.#skip(character);
      else if (character < " ") this.#listener.control(character);
      else if (character >= "\x7f" && character <= "\x9f") continue;
      else if (this.#state === "text") this.#listener.print(character);
      else if (this.#state === "escape") this.#escape(character);
      else this.#sequence(character);
    }
  }

  /** @param {"text" | "escape" | "sequence" | "string"} state */
  #enter(state) {
    this.#state = state;
    this.#buffered = "";
    this.#length = 0;
  }

  /** @param {string} character */
  #buffer(character) {
    if (++this.#length <= MAX_SEQUENCE) this.#buffered += character;
  }

  /** @param {string} character */
  #skip(character) {
    if (character === "\x07" || ++this.#length >= MAX_STRING) this.#enter("text");
  }

  /** @param {string} character */
  #escape(character) {
    if (character < "0") return this.#buffer(character);
    const name = this.#buffered + character;
    if (name === "[") return this.#enter("sequence");
    if (/^[\]PX^_]$/.test(name)) return this.#enter("string");
    this.#enter("text");
    this.#listener.escape(name);
  }

  /** @param {string} character */
  #sequence(character) {
    if (character < "@") return this.#buffer(character);
    const parts =
      this.#length <= MAX_SEQUENCE && /^([<-?]?)([\d:;]*)([ -/]*)$/.exec(this.#buffered);
    this.#enter("text");
    if (!parts) return;
    const parameters = parts[2]
      .split(";")
      .map((parameter) => parameter.split(":").map((it) => Math.min(Number(it), MAX_PARAMETER)));
    this.#listener.sequence(parts[1] + parts[3] + character, parameters);
  }
}
