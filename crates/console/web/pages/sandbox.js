// The page of one sandbox, living or ended.

import { hasStatus, poll } from "../region/api.js";
import { stateOf } from "../region/search.js";
import { h, show } from "../widgets/dom.js";
import { MIB, bytes, date, number, reason, relative } from "../widgets/format.js";
import { badge, card, chips, empty, heading, meter, sandboxLink } from "../widgets/parts.js";
import { Actions } from "./sandbox/actions.js";
import { StoryCard } from "./sandbox/story.js";
import { TerminalCard } from "./sandbox/terminal.js";
/** @import { Reading, Sandbox, Usage } from "../region/answers.js" */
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
  /** Where the story and usage are read. An operator may read those of any team's sandbox. */
  const records = session.operates ? `/region${path}` : path;
  const state = h("span");
  const details = h("div");
  const load = h("div");
  const usageBox = h("div");
  const story = new StoryCard(context, `${records}/story`);
  const terminal = new TerminalCard(id, signal);
  const actions = new Actions(api, id, () => refresh());
  let isRunning = false;

  const describe = async () => {
    /** @type {Sandbox | undefined} */
    let found;
    let absence = "This key lists no team's sandboxes, so only the story and usage are shown.";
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
    const wasRunning = isRunning;
    isRunning = found?.state === "running";
    if (isRunning !== wasRunning) readNow();
  };
  const read = async () => {
    /** @type {Reading[]} A guest that is busy or has just gone gives none. */
    const readings = isRunning ? await api.get(`${path}/metrics`, signal).catch(() => []) : [];
    show(load, ...readings.map((reading) => facts(loadOf(reading))));
  };
  const count = async () => {
    /** @type {Usage | null} */
    const usage = await api.get(`${records}/usage`, signal).catch((error) => {
      return hasStatus(error, 404) ? null : Promise.reject(error);
    });
    show(usageBox, usage && facts(usageOf(usage)));
  };
  const readNow = poll(REFRESH_MS, signal, read, reporter());
  const refreshers = [describe, count].map((task) => poll(REFRESH_MS, signal, task, reporter()));
  const refresh = () => [...refreshers, story.refresh].forEach((refreshOne) => refreshOne());
  session.sandboxList.watch(signal, (lines) => {
    if (lines.some((line) => line.sandboxID === id)) refresh();
  });

  const family = session.reads && h("a", { href: `#/tree?q=${id}` }, "In the fork tree");
  const side = h(
    "div",
    { class: "stack" },
    card("Details", details, family),
    card("Usage", h("div", {}, load, usageBox)),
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
 * @param {Reading} reading
 * @returns {Facts}
 */
function loadOf({ cpuUsedPct, memUsed, memTotal, diskUsed, diskTotal }) {
  return [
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
