// The fork tree's page, which follows forks as they happen.

import { ForkTree } from "../widgets/fork-tree.js";
import { heading, searchBox } from "../widgets/parts.js";
/** @import { PageContext } from "./context.js" */

/** @param {PageContext} context */
export function tree({ session: { sandboxList }, query, signal, reporter }) {
  const forkTree = new ForkTree(sandboxList, signal);
  const search = searchBox("Search by id, worker, state or key=value", query, () =>
    forkTree.narrow(search.value),
  );
  if (search.value) forkTree.narrow(search.value);
  const report = reporter();
  sandboxList.watch(signal, () => report(sandboxList.error));
  return [heading("Fork tree", search), forkTree.element];
}
