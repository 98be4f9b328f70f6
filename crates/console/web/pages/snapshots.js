// The team's kept snapshots, and what each costs.

import { poll } from "../region/api.js";
import { matcher } from "../region/search.js";
import { h, show } from "../widgets/dom.js";
import { bytes, number, relative } from "../widgets/format.js";
import { addressOf, choice, empty, heading, meter, searchBox, tile } from "../widgets/parts.js";
import { Rows } from "../widgets/rows.js";
/** @import { Snapshot, Team } from "../region/answers.js" */
/** @import { PageContext } from "./context.js" */

const REFRESH_MS = 15e3;

/** @param {PageContext} context */
export function snapshots({ session: { api }, query, signal, reporter }) {
  /** @type {Snapshot[] | undefined} Newest first. */
  let all;
  let largest = 0;
  /** @type {Rows<Snapshot>} */
  const rows = new Rows(
    {
      name: "Snapshots",
      titles: ["Snapshot", "Name", "Taken of", "Holds", "Taken", "Expires", "Its own bytes"],
      key: ({ snapshotID }) => snapshotID,
      address: ({ sandboxID }) => addressOf(sandboxID),
      cells: (snapshot) => [
        h("span", { class: "id" }, snapshot.snapshotID),
        snapshot.names.join(", "),
        h("span", { class: "id" }, snapshot.sandboxID),
        snapshot.memory ? "Memory and disk" : "Disk",
        relative(snapshot.createdAt),
        snapshot.expiresAt ? relative(snapshot.expiresAt) : "never",
        meter(snapshot.exclusiveBytes, largest, bytes(snapshot.exclusiveBytes), { warns: false }),
      ],
    },
    signal,
  );
  const tiles = h("div", { class: "tiles" });
  const order = choice("Order", [
    ["size", "Largest first"],
    ["age", "Newest first"],
  ]);
  const draw = () => {
    const matches = matcher(search.value);
    const found = all?.filter((it) =>
      matches([it.snapshotID, it.sandboxID, ...it.names].join(" ").toLowerCase()),
    );
    if (order.value === "size") found?.sort((a, b) => b.exclusiveBytes - a.exclusiveBytes);
    const hint = "Take one on a sandbox's page, or with forkyard snapshot.";
    rows.set(
      found ?? [],
      all && (search.value ? empty("Nothing matches") : empty("No snapshots are kept", hint)),
    );
  };
  const startOver = () => {
    draw();
    rows.moveTo(0);
  };
  const search = searchBox("Search by name, id or sandbox", query, startOver);
  order.addEventListener("change", startOver);

  const load = async () => {
    /** @type {Snapshot[]} */
    const listed = [];
    for await (const page of api.pages("/snapshots", {}, signal))
      listed.push(.../** @type {Snapshot[]} */ (page));
    /** @type {Team} */
    const { quotas, usage } = await api.get("/team", signal);
    all = listed;
    largest = all.reduce((most, it) => Math.max(most, it.exclusiveBytes), 0);
    const own = all.reduce((sum, it) => sum + it.exclusiveBytes, 0);
    const quota = quotas.storedBytes;
    const stored =
      quota === null
        ? "with paused sandboxes, templates and volumes"
        : meter(usage.storedBytes, quota, `of ${bytes(quota)}`);
    show(
      tiles,
      tile(
        "Kept",
        number(all.length),
        quotas.snapshots === null ? "with no quota" : `of ${number(quotas.snapshots)}`,
      ),
      tile("Their own bytes", bytes(own), "which no other snapshot shares"),
      tile("The team stores", bytes(usage.storedBytes), stored),
    );
    draw();
  };
  poll(REFRESH_MS, signal, load, reporter());
  return [heading("Snapshots", search, order), tiles, rows.element];
}
