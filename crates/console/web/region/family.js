// Lays sandboxes out as the rows of a tree. It does not recurse, since a line of forks has no limit.

/** @import { Sandbox } from "./answers.js" */
/** @import { SandboxList } from "./sandbox-list.js" */

/** Later generations are indented no further. */
export const MAX_INDENT = 12;

/**
 * @typedef {object} Branch
 * @property {string} id
 * @property {Sandbox | undefined} sandbox Absent if the row is only here for its descendants.
 * @property {Branch[]} children Oldest first.
 * @property {number} generation Its depth in the tree, from 0.
 * @property {boolean[]} rails For each indent, whether a later sibling comes below.
 */

/**
 * The wanted sandboxes and their ancestors, with the newest family first.
 * @param {Pick<SandboxList, "sandboxes" | "ancestors">} sandboxList
 * @param {(sandbox: Sandbox) => boolean} isWanted
 * @param {Set<string>} folded
 */
export function branches({ sandboxes, ancestors }, isWanted, folded) {
  const living = new Map(sandboxes.map((sandbox) => [sandbox.sandboxID, sandbox]));
  /** @type {Map<string, Branch>} */
  const made = new Map();
  /** @type {Branch[]} */
  const pending = [];
  for (const { sandboxID } of sandboxes.filter(isWanted).reverse()) {
    /** @type {Branch | undefined} */
    let child;
    /** @type {string | null | undefined} */
    let id = sandboxID;
    while (id && !made.has(id)) {
      child = {
        id,
        sandbox: living.get(id),
        children: child ? [child] : [],
        generation: 0,
        rails: [],
      };
      made.set(id, child);
      id = (child.sandbox ?? ancestors.get(id))?.parentID;
    }
    if (child) (made.get(id ?? "")?.children ?? pending).push(child);
  }

  const rows = [];
  for (let branch; (branch = pending.pop());) {
    rows.push(branch);
    if (folded.has(branch.id)) continue;
    const inherited = branch.rails.slice(0, MAX_INDENT - 1);
    for (const [fromLast, child] of branch.children.toReversed().entries()) {
      child.generation = branch.generation + 1;
      child.rails = [...inherited, fromLast > 0];
      pending.push(child);
    }
  }
  return rows;
}

/**
 * The ids of a sandbox's descendants, living or not.
 * @param {Pick<SandboxList, "sandboxes" | "ancestors">} sandboxList
 * @param {string} id
 */
export function descendantsOf({ sandboxes, ancestors }, id) {
  const parents = new Map(sandboxes.map(({ sandboxID, parentID }) => [sandboxID, parentID]));
  for (const [id, { parentID }] of ancestors) parents.set(id, parentID);
  const children = Map.groupBy(parents.keys(), (child) => parents.get(child));
  const found = new Set(children.get(id));
  // The loop also visits what it adds.
  for (const parent of found) children.get(parent)?.forEach((child) => found.add(child));
  return found;
}
