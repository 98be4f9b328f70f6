// Lists the team's sandboxes, and opens any other sandbox by its id.

import { MAX_SANDBOXES } from "../region/sandbox-list.js";
import { matcher, stateOf, textOf } from "../region/search.js";
import { h, show } from "../widgets/dom.js";
import { MIB, bytes, counted, number, relative } from "../widgets/format.js";
import {
  addressOf,
  badge,
  chips,
  empty,
  heading,
  sandboxLink,
  searchBox,
} from "../widgets/parts.js";
import { Rows } from "../widgets/rows.js";
/** @import { Sandbox } from "../region/answers.js" */
/** @import { PageContext } from "./context.js" */

/** @param {PageContext} context */
export function sandboxes({ session: { sandboxList, reads, operates }, query, signal, reporter }) {
  /** @type {Rows<Sandbox>} */
  const rows = new Rows(
    {
      name: "Sandboxes",
      titles: ["Sandbox", "State", "Template", "Worker", "Size", "Started", "Metadata"],
      key: ({ sandboxID }) => sandboxID,
      address: ({ sandboxID }) => addressOf(sandboxID),
      cells: (sandbox) => [
        h("span", { class: "id" }, sandbox.sandboxID),
        badge(stateOf(sandbox)),
        sandbox.templateID,
        sandbox.workerID,
        `${sandbox.cpuCount} vCPU, ${bytes(sandbox.memoryMB * MIB)}`,
        relative(sandbox.startedAt),
        chips(sandbox.metadata, 6),
      ],
    },
    signal,
  );
  const count = h("span", { class: "count" });
  const report = reporter();
  const search = searchBox("Search by id, template, worker, state or key=value", query, () => {
    draw();
    rows.moveTo(0);
  });
  const typedId = () =>
    search.value
      .trim()
      .toLowerCase()
      .match(/^[a-z0-9]{20}$/)?.[0];
  search.addEventListener("keydown", ({ key }) => {
    const id = typedId() ?? rows.current?.sandboxID;
    if (key !== "Enter" || !id) return;
    search.blur();
    location.hash = addressOf(id);
  });

  const notice = () => {
    const id = typedId();
    if (id) return empty("It is not in this list", "Look for the story of ", sandboxLink(id));
    const others = operates ? "has ended or is another team's" : "has ended";
    const hint = `For the story of a sandbox that ${others}, enter its whole id.`;
    if (!reads) return empty("This key lists no team's sandboxes", hint);
    return (
      sandboxList.state === "live" && empty(search.value ? "Nothing matches" : "No sandboxes", hint)
    );
  };
  const draw = () => {
    const all = sandboxList.sandboxes;
    const matches = matcher(search.value);
    const found = all.filter((sandbox) => matches(textOf(sandbox)));
    const total = `${all.length < MAX_SANDBOXES ? "" : "the newest "}${counted(all.length, "sandbox", "sandboxes")}`;
    show(count, found.length < all.length ? `${number(found.length)} of ${total}` : total);
    rows.set(found, notice());
    report(sandboxList.error);
  };
  sandboxList.watch(signal, draw);
  const ages = setInterval(draw, 30e3);
  signal.addEventListener("abort", () => clearInterval(ages));
  return [heading("Sandboxes", count, search), rows.element];
}
