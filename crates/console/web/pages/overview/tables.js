// The overview's tables.

import { h } from "../../widgets/dom.js";
import { MIB, bytes, counted, number } from "../../widgets/format.js";
import { badge, empty, measured, meter, table } from "../../widgets/parts.js";
/** @import { Control, Usage, Worker } from "../../region/answers.js" */

/**
 * Workers that are silent, draining or refusing come first.
 * @param {Worker[]} workers
 */
export function workerTable(workers) {
  if (workers.length === 0) return empty("No worker has joined");
  const stateOf = (/** @type {Worker} */ { state, draining, refusing }) =>
    state === "silent" ? state : draining ? "draining" : refusing ? "refusing" : state;
  const isHealthy = (/** @type {Worker} */ worker) => +(stateOf(worker) === "answering");
  const ordered = workers.toSorted(
    (a, b) => isHealthy(a) - isHealthy(b) || a.name.localeCompare(b.name, "en", { numeric: true }),
  );
  const rows = ordered.map((worker) => {
    const { reserved, capacity, memory } = worker;
    return [
      h("span", {}, h("b", {}, worker.name), h("small", {}, ` ${worker.vmm}`)),
      noted(stateOf(worker), worker.refusing),
      number(worker.sandboxes),
      meter(
        reserved.vcpus,
        capacity.vcpus,
        `${number(reserved.vcpus)} of ${number(capacity.vcpus)}`,
      ),
      meter(reserved.memoryMiB, capacity.memoryMiB, bytes(reserved.memoryMiB * MIB)),
      memory
        ? meter(
            memory.usedBytes,
            memory.budgetBytes,
            `${bytes(memory.usedBytes)} of ${bytes(memory.budgetBytes)}`,
          )
        : measured(null),
      measured(memory?.sharedBytes),
      measured(memory?.spilledBytes),
    ];
  });
  const memoryTitles = ["Memory reserved", "Used, of budget", "Shared", "Spilled"];
  return table(["Worker", "State", "Sandboxes", "vCPUs", ...memoryTitles], rows);
}

/** @param {Control[]} controls */
export function controlTable(controls) {
  const rows = controls.map(({ id, address, role, reachable, trouble, appliedIndex, lag }) => [
    h("b", {}, id === null ? "?" : `control-${id}`),
    noted(reachable ? (role ?? "answering") : "unreachable", trouble),
    h("span", { class: "id" }, address),
    appliedIndex === null ? "" : number(appliedIndex),
    lag === null ? "" : counted(lag, "entry", "entries"),
  ]);
  return table(["Node", "Role", "Address", "Applied", "Behind"], rows);
}

/** @param {Usage[]} teams */
export function teamTable(teams) {
  const rows = teams
    .toSorted((a, b) => b.vcpuSeconds - a.vcpuSeconds)
    .map(({ team, vcpuSeconds, memoryMiBSeconds, storedBytes }) => [
      h("b", {}, team),
      number(vcpuSeconds / 3600),
      number(memoryMiBSeconds / 1024 / 3600),
      bytes(storedBytes),
    ]);
  return table(["Team", "vCPU-hours", "GiB-hours", "Stored"], rows);
}

/**
 * @param {string} state
 * @param {string | null} why
 */
function noted(state, why) {
  return h("span", {}, badge(state), why && h("small", { class: "why" }, why));
}
