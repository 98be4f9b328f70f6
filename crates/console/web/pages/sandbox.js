// The page of one sandbox, living or ended.

import { hasStatus, poll } from "../region/api.js";
import { stateOf } from "../region/search.js";
import { h, show } from "../widgets/dom.js";
import { MIB, bytes, clock, date, number, reason, relative } from "../widgets/format.js";
import {
  badge,
  button,
  card,
  chips,
  empty,
  errorMessage,
  heading,
  measured,
  meter,
  sandboxLink,
} from "../widgets/parts.js";
import { Actions } from "./sandbox/actions.js";
import { StoryCard } from "./sandbox/story.js";
import { TerminalCard } from "./sandbox/terminal.js";
/** @import { Reading, Sandbox, SandboxMemory, Usage } from "../region/answers.js" */
/** @import { Child } from "../widgets/dom.js" */
/** @import { PageContext } from "./context.js" */

const REFRESH_MS = 5000;

/**
 * @param {PageContext} context
 * @param {string} id The id from the address, which anybody may have written.
 */
export function sandbox(context, id) {
  if (!/^[a-z0-9]{1,63}$/.test(id))
    return [empty("That is not a sandbox's id", "An id has small letters and digits.")];
  const { session, signal, reporter } = context;
  const { api } = session;
  const path = `/sandboxes/${id}`;
  /** Where the story, memory and usage are read. An operator may read those of any team's sandbox. */
  const records = session.operates ? `/region${path}` : path;
  const state = h("span");
  const details = h("div");
  const load = h("div");
  const memoryBox = h("div");
  const memoryCard = card("Memory on the host", memoryBox);
  const usageBox = h("div");
  const story = new StoryCard(context, `${records}/story`);
  const terminal = new TerminalCard(id, signal);
  const actions = new Actions(api, id, () => refresh());
  // The page never polls the guest, since answering would keep it from being idle.
  const askGuest = button("Ask the guest", async () => {
    askGuest.disabled = true;
    try {
      /** @type {Reading[]} */
      const readings = await api.get(`${path}/metrics`, signal);
      show(load, ...readings.map((reading) => facts(loadOf(reading))));
    } catch (error) {
      show(load, errorMessage(error));
    }
    askGuest.disabled = false;
  });
  askGuest.title = "Reads the guest's own figures, which wakes a shrunk sandbox";
  askGuest.hidden = memoryCard.hidden = true;

  const describe = async () => {
    /** @type {Sandbox | undefined} */
    let found;
    let absence = "This key lists no team's sandboxes, so the details are not shown.";
    try {
      if (session.reads) found = await api.get(path, signal);
    } catch (error) {
      if (!hasStatus(error, 404)) throw error;
      absence = reason(error);
    }
    show(state, found && badge(stateOf(found)));
    show(details, found ? facts(factsOf(found)) : h("p", { class: "absence" }, absence));
    actions.set(found);
    terminal.set(found);
    askGuest.hidden = found?.state !== "running";
    if (askGuest.hidden) show(load);
  };
  const record = (/** @type {string} */ name) =>
    api.get(`${records}/${name}`, signal).catch((error) => {
      return hasStatus(error, 404) ? null : Promise.reject(error);
    });
  const measure = async () => {
    /** @type {SandboxMemory | null} */
    const memory = await record("memory");
    memoryCard.hidden = !memory;
    show(memoryBox, memory && facts(memoryOf(memory)));
  };
  const count = async () => {
    /** @type {Usage | null} */
    const usage = await record("usage");
    show(usageBox, usage && facts(usageOf(usage)));
  };
  const tasks = [describe, measure, count];
  const refreshers = tasks.map((task) => poll(REFRESH_MS, signal, task, reporter()));
  const refresh = () => [...refreshers, story.refresh].forEach((refreshOne) => refreshOne());
  session.sandboxList.watch(signal, (lines) => {
    if (lines.some((line) => line.sandboxID === id)) refresh();
  });

  const family = session.reads && h("a", { href: `#/tree?q=${id}` }, "In the fork tree");
  const side = h(
    "div",
    { class: "stack" },
    card("Details", details, family),
    memoryCard,
    card("Usage", h("div", {}, usageBox, load), askGuest),
  );
  return [
    heading(h("span", { class: "id" }, id), state, actions.element),
    h(
      "div",
      { class: "with-side" },
      h("div", { class: "stack" }, story.element, terminal.element),
      side,
    ),
  ];
}

/** @typedef {[name: string, value: Child][]} Facts */

/** @param {Facts} pairs A pair without a value is left out. */
function facts(pairs) {
  return h(
    "dl",
    {},
    ...pairs.flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : [])),
  );
}

/**
 * @param {Sandbox} sandbox
 * @returns {Facts}
 */
function factsOf(sandbox) {
  const { state, endAt, expiresAt, metadata, parentID } = sandbox;
  const timeout = endAt.startsWith("999")
    ? "none"
    : `${sandbox.lifecycle.onTimeout}s it ${relative(endAt)}`;
  return [
    ["Template", sandbox.templateID],
    ["Parent", parentID && sandboxLink(parentID)],
    ["Worker", sandbox.workerID],
    [
      "Size",
      `${sandbox.cpuCount} vCPU, ${bytes(sandbox.memoryMB * MIB)}, ${bytes(sandbox.diskSizeMB * MIB)} disk`,
    ],
    ["Started", date(sandbox.startedAt)],
    state === "running" ? ["Timeout", timeout] : ["Paused", date(endAt)],
    ["Because", sandbox.pausedBecause],
    ["Expires", expiresAt && relative(expiresAt)],
    ["Metadata", Object.keys(metadata).length > 0 && chips(metadata)],
  ];
}

/**
 * @param {SandboxMemory} memory
 * @returns {Facts}
 */
function memoryOf({ usedBytes, sharedBytes, spilledBytes, shrunk, waiting }) {
  return [
    ["Used", measured(usedBytes)],
    ["Shared", measured(sharedBytes)],
    ["Spilled", measured(spilledBytes)],
    ["Shrunk", shrunk && "yes, until the guest is busy again"],
    ["Waiting", waiting && h("span", { class: "wary" }, reason(waiting))],
  ];
}

/**
 * @param {Reading} reading
 * @returns {Facts}
 */
function loadOf({ timestamp, cpuUsedPct, memUsed, memTotal, diskUsed, diskTotal }) {
  return [
    ["Asked at", clock(timestamp)],
    ["CPU", meter(cpuUsedPct, 100, `${number(cpuUsedPct)}%`)],
    ["Memory", meter(memUsed, memTotal, bytes(memUsed))],
    ["Disk", meter(diskUsed, diskTotal, bytes(diskUsed))],
  ];
}

/**
 * @param {Usage} usage
 * @returns {Facts}
 */
function usageOf({ vcpuSeconds, memoryMiBSeconds, storedBytes }) {
  return [
    ["Reserved", `${number(vcpuSeconds)} vCPU-s, ${number(memoryMiBSeconds / 1024)} GiB-s`],
    ["Stored", bytes(storedBytes)],
  ];
}
