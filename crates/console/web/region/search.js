// Matches the words in a search box against sandboxes and snapshots.

/** @import { Sandbox } from "./answers.js" */

/** @type {WeakMap<Sandbox, string>} */
const TEXTS = new WeakMap();

/**
 * Every word must be somewhere in the text, in either case.
 * @param {string} search
 * @returns {(lowerCaseText: string) => boolean}
 */
export function matcher(search) {
  const words = search.toLowerCase().split(/\s+/);
  return (text) => words.every((word) => text.includes(word));
}

/** @param {Sandbox} sandbox */
export function stateOf({ state, workerSilent }) {
  return workerSilent && state === "running" ? "silent" : state;
}

/** @param {Sandbox} sandbox */
export function textOf(sandbox) {
  let text = TEXTS.get(sandbox);
  if (text === undefined) {
    const { sandboxID, parentID, templateID, workerID, metadata } = sandbox;
    const pairs = Object.entries(metadata).map((pair) => pair.join("="));
    text = [sandboxID, parentID, templateID, workerID, stateOf(sandbox), ...pairs]
      .join(" ")
      .toLowerCase();
    TEXTS.set(sandbox, text);
  }
  return text;
}
