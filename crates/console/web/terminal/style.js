// Colours and attributes. A colour is made of numbers alone, so no text of a guest's reaches CSS.

/**
 * @typedef {Readonly<{
 *   foreground?: string, background?: string, bold?: boolean, faint?: boolean, italic?: boolean,
 *   underline?: boolean, inverse?: boolean, hidden?: boolean, struck?: boolean,
 * }>} Style
 */

/** @type {Style} */
export const PLAIN = {};

/** @type {Record<number, Style>} */
const CHANGES = {
  1: { bold: true },
  2: { faint: true },
  3: { italic: true },
  4: { underline: true },
  7: { inverse: true },
  8: { hidden: true },
  9: { struck: true },
  22: { bold: false, faint: false },
  23: { italic: false },
  24: { underline: false },
  27: { inverse: false },
  28: { hidden: false },
  29: { struck: false },
  39: { foreground: undefined },
  49: { background: undefined },
};
for (let colour = 0; colour < 8; colour++) {
  CHANGES[30 + colour] = { foreground: indexed(colour) };
  CHANGES[40 + colour] = { background: indexed(colour) };
  CHANGES[90 + colour] = { foreground: indexed(colour + 8) };
  CHANGES[100 + colour] = { background: indexed(colour + 8) };
}

/**
 * What `ESC [ … m` makes of a style.
 * @param {Style} style
 * @param {number[][]} parameters
 * @returns {Style}
 */
export function restyled(style, parameters) {
  for (let at = 0; at < parameters.length; at++) {
    let [code, ...parts] = parameters[at];
    if (code === 38 || code === 48 || code === 58) {
      if (parts.length === 0) {
        const count = parameters[at + 1]?.[0] === 2 ? 4 : 2;
        parts = parameters.slice(at + 1, at + 1 + count).map(([part]) => part);
        at += count;
      }
      const colour = parts[0] === 2 ? rgb(parts.slice(1).slice(-3)) : indexed(parts[1] ?? 0);
      if (code !== 58) style = { ...style, [code === 38 ? "foreground" : "background"]: colour };
    } else if (code === 0) {
      style = PLAIN;
    } else {
      style = { ...style, ...CHANGES[code === 4 && parts[0] === 0 ? 24 : code] };
    }
  }
  return style;
}

/** @param {number[]} levels */
function rgb(levels) {
  return `rgb(${[0, 1, 2].map((at) => Math.min(levels[at] ?? 0, 255)).join(" ")})`;
}

/** @param {number} index One of xterm's 256. */
function indexed(index) {
  if (index < 16) return `var(--ansi-${index})`;
  if (index >= 232) return rgb(Array(3).fill(8 + 10 * (index - 232)));
  const steps = [36, 6, 1].map((weight) => Math.floor((index - 16) / weight) % 6);
  return rgb(steps.map((step) => step && 55 + 40 * step));
}
