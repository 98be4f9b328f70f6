// Who was forked from whom, as it happens.

import { Lineage } from "../widgets/lineage.js";
import { heading, searchBox } from "../widgets/parts.js";
/** @import { Visit } from "./visit.js" */

/** @param {Visit} visit */
export function tree({ session: { roster }, query, signal, reporter }) {
  const lineage = new Lineage(roster, signal);
  const search = searchBox("Search by id, worker, state or key=value", query, () =>
    lineage.narrow(search.value),
  );
  if (search.value) lineage.narrow(search.value);
  const report = reporter();
  roster.watch(signal, () => report(roster.error));
  return [heading("Fork tree", search), lineage.element];
}
