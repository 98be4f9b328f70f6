// The team's sandboxes, listed once and then kept up to date by the event stream.
//
// The stream is opened before the list is read, and events are applied in order between reads. An
// event that is older than the list may set a sandbox back, but the events after it put that right.

import { inView, sleep } from "./api.js";
import { events } from "./events.js";
/** @import { Api } from "./api.js" */
/** @import { Line, Sandbox, Tree } from "./answers.js" */

export const MAX_SANDBOXES = 50_000;
const MAX_ANCESTORS = 100_000;
/** Events are applied in batches this far apart. A batch costs one redraw and at most one list. */
const BATCH_MS = 400;
const RETRY_MS = 2000;

/** @type {Record<string, Partial<Sandbox>>} */
const EFFECTS = {
  paused: { state: "paused", workerSilent: false },
  resumed: { state: "running", workerSilent: false },
  rolled_back: { state: "running", workerSilent: false },
  moved: { state: "running", workerSilent: false },
  worker_silent: { workerSilent: true },
  worker_back: { workerSilent: false },
};

export class SandboxList {
  /** @type {"loading" | "live" | "reconnecting"} */
  state = "loading";
  /** @type {unknown} Why the list is reconnecting. */
  error = null;
  /** @type {Sandbox[]} Newest first. */
  sandboxes = [];
  /**
   * The sandboxes that are not in the list, but may have descendants in it.
   * @type {Map<string, Tree["sandboxes"][0]>}
   */
  ancestors = new Map();
  /** @type {Map<string, Sandbox>} */
  #living = new Map();
  /** @type {string | undefined} The last event applied. Without one, every sandbox is listed. */
  #reached;
  /** @type {Set<(lines: Line[]) => void>} */
  #watchers = new Set();
  #api;

  /** @param {Api} api */
  constructor(api) {
    this.#api = api;
  }

  /**
   * Calls `changed` now and after each change, with the events that made it.
   * @param {AbortSignal} signal
   * @param {(lines: Line[]) => void} changed
   */
  watch(signal, changed) {
    this.#watchers.add(changed);
    signal.addEventListener("abort", () => this.#watchers.delete(changed));
    changed([]);
  }

  /** @param {AbortSignal} signal */
  async follow(signal) {
    while (!signal.aborted) {
      // A browser has six HTTP/1 connections to a host, so tabs that are out of view give theirs up.
      const connection = new AbortController();
      const scope = AbortSignal.any([signal, connection.signal]);
      document.addEventListener("visibilitychange", () => document.hidden && connection.abort(), {
        signal: scope,
      });
      const error = await this.#connect(scope).catch((error) => error);
      const wasAborted = scope.aborted;
      connection.abort();
      if (!wasAborted) {
        this.error = error;
        this.#publish("reconnecting");
        await sleep(RETRY_MS);
      }
      await inView();
    }
  }

  /** @param {AbortSignal} signal */
  async #connect(signal) {
    const path = this.#reached ? `/events?after=${this.#reached}` : "/events";
    const stream = events(await this.#api.send("GET", path, { signal }));
    /** @type {{id?: string, event?: string, data?: string}[]} */
    const waiting = [];
    let isOpen = true;
    (async () => {
      for await (const event of stream) waiting.push(event);
    })()
      .catch(() => {})
      .then(() => (isOpen = false));

    if (!this.#reached) await this.#listAll(signal);
    this.#publish("live");
    for (; isOpen; await sleep(BATCH_MS)) {
      const batch = waiting.splice(0);
      if (batch.some(({ event }) => event === "gap")) {
        this.#reached = undefined;
        await this.#listAll(signal);
        this.#publish("live");
      } else {
        const lines = batch.flatMap(({ data }) => (data ? [JSON.parse(data)] : []));
        if (lines.length > 0) await this.#apply(lines, signal);
      }
      this.#reached = batch.findLast(({ id }) => id)?.id ?? this.#reached;
    }
    throw new Error("the gateway ended the stream of events");
  }

  /** @param {AbortSignal} signal */
  async #listAll(signal) {
    const living = new Map();
    for await (const page of this.#list({}, signal)) {
      for (const sandbox of page) living.set(sandbox.sandboxID, sandbox);
      if (living.size >= MAX_SANDBOXES) break;
      if (this.state !== "loading") continue;
      this.#living = living;
      this.#publish("loading");
    }
    this.#living = living;
    this.ancestors.clear();
    await this.#findAncestors(signal);
  }

  /**
   * @param {Line[]} lines
   * @param {AbortSignal} signal
   */
  async #apply(lines, signal) {
    let firstStart = Infinity;
    for (const { event, at, sandboxID, parentID, workerID } of lines) {
      const sandbox = this.#living.get(sandboxID);
      if (event === "ended") {
        this.#living.delete(sandboxID);
        this.ancestors.set(sandboxID, { sandboxID, parentID, state: "ended" });
      } else if (sandbox) {
        this.#living.set(sandboxID, { ...sandbox, workerID, ...EFFECTS[event ?? ""] });
      } else if (event === "created" || event === "forked") {
        firstStart = Math.min(firstStart, Date.parse(at));
      }
    }
    if (firstStart < Infinity) {
      for await (const page of this.#list(
        { startedAfter: new Date(firstStart).toISOString() },
        signal,
      )) {
        for (const sandbox of page) this.#living.set(sandbox.sandboxID, sandbox);
      }
    }
    if (this.ancestors.size > MAX_ANCESTORS) this.ancestors.clear();
    await this.#findAncestors(signal);
    this.#publish("live", lines);
  }

  /**
   * @param {Record<string, string>} filter
   * @param {AbortSignal} signal
   * @returns {AsyncGenerator<Sandbox[]>}
   */
  #list(filter, signal) {
    return this.#api.pages("/v2/sandboxes", filter, signal);
  }

  /** @param {AbortSignal} signal */
  async #findAncestors(signal) {
    const isKnown = (/** @type {string} */ id) => this.#living.has(id) || this.ancestors.has(id);
    const missing = [...this.#living.values()].flatMap(({ parentID: id }) =>
      id && !isKnown(id) ? id : [],
    );
    if (missing.length === 0) return;
    /** @type {Tree} */
    const tree = await this.#api.get("/tree", signal);
    // A parent that the tree has left out is taken to have ended, so it is not asked for again.
    const guesses = missing.map((sandboxID) => ({ sandboxID, parentID: null, state: "ended" }));
    for (const { sandboxID, parentID, state } of [...guesses, ...tree.sandboxes]) {
      if (!this.#living.has(sandboxID))
        this.ancestors.set(sandboxID, { sandboxID, parentID, state });
    }
  }

  /**
   * @param {SandboxList["state"]} state
   * @param {Line[]} lines
   */
  #publish(state, lines = []) {
    this.state = state;
    if (state !== "reconnecting") this.error = null;
    const dated = [...this.#living.values()].map((sandbox) => ({
      sandbox,
      at: Date.parse(sandbox.startedAt),
    }));
    this.sandboxes = dated.sort((a, b) => b.at - a.at).map(({ sandbox }) => sandbox);
    for (const { sandboxID } of this.sandboxes.splice(MAX_SANDBOXES))
      this.#living.delete(sandboxID);
    for (const changed of this.#watchers) changed(lines);
  }
}
