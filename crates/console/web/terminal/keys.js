// What keys and pastes send, as xterm spells them.

/** @type {Record<string, string>} */
const CURSOR = {
  ArrowUp: "A",
  ArrowDown: "B",
  ArrowRight: "C",
  ArrowLeft: "D",
  Home: "H",
  End: "F",
};
/** @type {Record<string, string>} */
const LOW_FUNCTIONS = { F1: "P", F2: "Q", F3: "R", F4: "S" };
/** @type {Record<string, number>} */
const NUMBERED = {
  Insert: 2,
  Delete: 3,
  PageUp: 5,
  PageDown: 6,
  F5: 15,
  F6: 17,
  F7: 18,
  F8: 19,
  F9: 20,
  F10: 21,
  F11: 23,
  F12: 24,
};
/** @type {Record<string, string>} */
const CONTROLS = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };

/**
 * Returns what a key sends, or null to leave the key to the browser. The browser keeps text, copy
 * and paste, and Shift+Tab, which moves the focus.
 * @param {{key: string, shiftKey?: boolean, altKey?: boolean, ctrlKey?: boolean, metaKey?: boolean}} press
 * @param {boolean} applicationKeys
 * @returns {string | null}
 */
export function pressed({ key, shiftKey, altKey, ctrlKey, metaKey }, applicationKeys) {
  if (metaKey || (shiftKey && (key === "Tab" || key === "Insert"))) return null;
  const modifiers = (shiftKey ? 1 : 0) + (altKey ? 2 : 0) + (ctrlKey ? 4 : 0);
  const letter = CURSOR[key] ?? LOW_FUNCTIONS[key];
  if (letter && modifiers) return `\x1b[1;${modifiers + 1}${letter}`;
  if (letter) return `\x1b${key in CURSOR && !applicationKeys ? "[" : "O"}${letter}`;
  if (key in NUMBERED) return `\x1b[${NUMBERED[key]}${modifiers ? `;${modifiers + 1}` : ""}~`;
  if (key in CONTROLS) return (altKey ? "\x1b" : "") + CONTROLS[key];
  // Some keyboards report AltGr as Ctrl and Alt together, so that pair is left to the browser.
  if (altKey && !ctrlKey && /^[a-z.]$/i.test(key)) return `\x1b${key}`;
  if (ctrlKey && !altKey && (shiftKey ? /^[@^_]$/ : /^[a-z[\\\] ]$/i).test(key)) {
    return String.fromCharCode(key.charCodeAt(0) & 0x1f);
  }
  return null;
}

/**
 * Returns what a paste sends. Controls are left out, so that the text cannot end its own bracket.
 * @param {string} text
 * @param {boolean} bracketed
 */
export function pasted(text, bracketed) {
  const plain = text.replace(/\r?\n/g, "\r").replace(/[^\P{Cc}\r\t]/gu, "");
  return bracketed ? `\x1b[200~${plain}\x1b[201~` : plain;
}
