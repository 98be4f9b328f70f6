// The region at a glance, for an operator.

import { poll } from "../region/api.js";
import { h, show } from "../widgets/dom.js";
import { MIB, bytes, counted, duration, number } from "../widgets/format.js";
import { ForkTree } from "../widgets/fork-tree.js";
import { card, meter, tile } from "../widgets/parts.js";
import { Latency, percentile } from "./overview/latency.js";
import { controlTable, teamTable, workerTable } from "./overview/tables.js";
/** @import { Region, Start, Worker, WorkerMemory } from "../region/answers.js" */
/** @import { PageContext } from "./context.js" */

const REFRESH_MS = 3000;
const REFRESH_TEAMS_MS = 15e3;

/** @param {PageContext} context */
export function overview({ session: { api, sandboxList, reads, team }, signal, reporter }) {
  const tiles = h("div", { class: "tiles" });
  const workers = h("div");
  const controls = h("div");
  const teams = h("div");
  const latency = new Latency(signal);
  const load = async () => {
    /** @type {[Region, Start[]]} */
    const [region, starts] = await Promise.all([
      api.get("/region", signal),
      api.get("/region/starts", signal),
    ]);
    show(tiles, ...totals(region, starts));
    show(workers, workerTable(region.workers));
    show(controls, controlTable(region.controls));
    latency.set(starts);
    if (region.leader === null)
      throw new Error("no control node leads a quorum, so these figures may be old");
  };
  poll(REFRESH_MS, signal, load, reporter());
  poll(
    REFRESH_TEAMS_MS,
    signal,
    async () => show(teams, teamTable(await api.get("/region/usage", signal))),
    reporter(),
  );

  const forks =
    reads &&
    card(
      "Fork tree",
      new ForkTree(sandboxList, signal).element,
      h("a", { href: "#/tree" }, `Team ${team}`),
    );
  return [
    tiles,
    h(
      "div",
      { class: "columns" },
      card("Start latency", latency.element, h("small", {}, "at this gateway")),
      forks,
    ),
    card("Workers", workers),
    h("div", { class: "columns" }, card("Control nodes", controls), card("Usage by team", teams)),
  ];
}

/**
 * @param {Region} region
 * @param {Start[]} starts
 */
function totals({ workers, controls }, starts) {
  const sum = (/** @type {(worker: Worker) => number} */ of) =>
    workers.reduce((sum, worker) => sum + of(worker), 0);
  const vcpus = sum((it) => it.reserved.vcpus);
  const allVcpus = sum((it) => it.capacity.vcpus);
  const memory = sum((it) => it.reserved.memoryMiB) * MIB;
  const allMemory = sum((it) => it.capacity.memoryMiB) * MIB;
  const forks = starts.filter(({ kind }) => kind === "fork").map(({ totalMs }) => totalMs);
  const up =
    sum((it) => +(it.state === "answering")) + controls.filter((it) => it.reachable).length;
  const nodes = `${counted(workers.length, "worker")}, ${counted(controls.length, "control node")}`;
  return [
    tile("Running sandboxes", number(sum((it) => it.sandboxes)), "of every team"),
    forks.length > 0
      ? tile(
          "Median fork",
          duration(percentile(forks, 50)),
          `of the last ${counted(forks.length, "child", "children")}`,
        )
      : tile("Median fork", "–", "none at this gateway yet"),
    tile("vCPUs reserved", number(vcpus), meter(vcpus, allVcpus, `of ${number(allVcpus)}`)),
    tile("Memory reserved", bytes(memory), meter(memory, allMemory, `of ${bytes(allMemory)}`)),
    memoryTile(workers),
    tile("Nodes up", `${up} of ${workers.length + controls.length}`, nodes),
  ];
}

/**
 * The totals leave out each worker whose memory is unknown, and the tile says how many those are.
 * @param {Worker[]} workers
 */
function memoryTile(workers) {
  const known = workers.flatMap(({ memory }) => memory ?? []);
  if (known.length === 0) return tile("Memory used", "unknown", "no worker has reported it");
  const sum = (/** @type {keyof WorkerMemory} */ field) =>
    known.reduce((sum, memory) => sum + memory[field], 0);
  const unknown = workers.length - known.length;
  return tile(
    "Memory used",
    bytes(sum("usedBytes")),
    meter(sum("usedBytes"), sum("budgetBytes"), `of ${bytes(sum("budgetBytes"))}`),
    h("p", {}, `${bytes(sum("sharedBytes"))} shared`),
    h("p", {}, `${bytes(sum("spilledBytes"))} spilled`),
    unknown > 0 && h("p", { class: "wary" }, `unknown on ${counted(unknown, "worker")}`),
  );
}
