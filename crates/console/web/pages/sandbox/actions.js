// What a key with the scope `write` can do to a sandbox.

import { ask, field } from "../../widgets/dialog.js";
import { h, show } from "../../widgets/dom.js";
import { counted, date, reason } from "../../widgets/format.js";
import { button, choice } from "../../widgets/parts.js";
/** @import { Api } from "../../region/api.js" */
/** @import { Checkpoint, Sandbox, Snapshot } from "../../region/answers.js" */

export class Actions {
  element = h("div", { class: "actions" });
  #api;
  #id;
  #path;
  #changed;

  /**
   * @param {Api} api
   * @param {string} id
   * @param {() => void} changed
   */
  constructor(api, id, changed) {
    this.#api = api;
    this.#id = id;
    this.#path = `/sandboxes/${id}`;
    this.#changed = changed;
  }

  /** @param {Sandbox | undefined} sandbox */
  set(sandbox) {
    // Only a key with the scope `write` is given the token.
    if (!sandbox?.envdAccessToken) return show(this.element);
    /** @type {(label: string, action: () => Promise<void>, kind?: string) => HTMLElement} */
    const offer = (label, action, kind) => button(label, () => action().then(this.#changed), kind);
    show(
      this.element,
      offer("Fork", () => this.#fork(), "primary"),
      offer("Snapshot", () => this.#snapshot()),
      sandbox.state === "paused"
        ? offer("Resume", () => this.#resume())
        : offer("Pause", () => this.#pause()),
      offer("Roll back", () => this.#rollBack()),
      offer("Kill", () => this.#kill(), "danger"),
    );
  }

  /**
   * @param {string} verb
   * @param {object} body
   */
  #post(verb, body, headers = {}) {
    return this.#api.send("POST", `${this.#path}/${verb}`, { body, headers });
  }

  #fork() {
    const count = h("input", { type: "number", value: 1, min: 1, max: 1000, required: true });
    const where = choice("Placement", [
      ["", "Wherever is best"],
      ["same-host", "On this host"],
      ["other-host", "On another host"],
      ["spread", "Spread over hosts"],
    ]);
    const timeout = timeoutInput();
    const act = async () => {
      const body = { count: count.valueAsNumber, timeout: timeout.valueAsNumber };
      /** @type {{error?: {message: string}}[]} */
      const children = await (
        await this.#post("fork", body, where.value ? { "Forkyard-Placement": where.value } : {})
      ).json();
      const failures = children.flatMap(({ error }) => error?.message ?? []);
      const all = counted(children.length, "child", "children");
      if (failures.length > 0)
        throw new Error(`${failures.length} of ${all} did not start: ${failures[0]}`);
      location.hash = `#/tree?q=${this.#id}`;
    };
    const fields = [
      field("Children", count),
      field("Placement", where),
      field("Timeout, in seconds", timeout),
    ];
    return ask({
      title: "Fork",
      text: "Each child starts with this sandbox's processes, memory and files.",
      fields,
      verb: "Fork",
      act,
    });
  }

  #snapshot() {
    const name = h("input", { placeholder: "name or name:tag", spellcheck: "false" });
    const act = () => this.#post("snapshots", { name: name.value.trim() || undefined });
    const text =
      "Its memory and disk are kept until the snapshot is deleted. A name that is in use moves to this one.";
    return ask({
      title: "Snapshot",
      text,
      fields: [field("Name, if any", name)],
      verb: "Snapshot",
      act,
    });
  }

  #pause() {
    const text =
      "It moves to the store with its memory, and frees its worker. Open connections are cut.";
    return ask({ title: "Pause", text, verb: "Pause", act: () => this.#post("pause", {}) });
  }

  #resume() {
    const timeout = timeoutInput();
    const act = () => this.#post("connect", { timeout: timeout.valueAsNumber });
    const fields = [field("Timeout, in seconds", timeout)];
    return ask({
      title: "Resume",
      text: "It goes on from where it was paused.",
      fields,
      verb: "Resume",
      act,
    });
  }

  #rollBack() {
    const point = h("select", { required: true }, h("option", { value: "" }, "Looking…"));
    this.#points().then(
      (options) => point.replaceChildren(...options),
      (error) => show(point, h("option", { value: "" }, reason(error))),
    );
    const act = () => this.#post("rollback", { snapshotID: point.value });
    const text = "Its memory and files go back, and all that it has done since is lost.";
    return ask({
      title: "Roll back",
      text,
      fields: [field("Back to", point)],
      verb: "Roll back",
      destroys: true,
      act,
    });
  }

  /** The sandbox's checkpoints and its last 1,000 kept snapshots, newest first. */
  async #points() {
    /** @type {[Checkpoint[], Snapshot[]]} */
    const [checkpoints, snapshots] = await Promise.all([
      this.#api.get(`${this.#path}/checkpoints`),
      this.#api.get(`/snapshots?limit=1000&sandboxID=${this.#id}`),
    ]);
    const points = [
      ...checkpoints.map((it) => ({ ...it, label: `before ${it.command}` })),
      ...snapshots.map((it) => ({ ...it, label: `snapshot ${it.names[0] ?? it.snapshotID}` })),
    ].sort((a, b) => Date.parse(b.createdAt) - Date.parse(a.createdAt));
    if (points.length === 0) throw new Error("it has no snapshot and no checkpoint");
    return points.map((it) =>
      h("option", { value: it.snapshotID }, `${date(it.createdAt)}: ${it.label}`),
    );
  }

  #kill() {
    const family = h("input", { type: "checkbox" });
    const act = () => this.#api.send("DELETE", this.#path + (family.checked ? "/tree" : ""));
    const text = "Its memory and files are lost. Its story and its kept snapshots stay.";
    return ask({
      title: "Kill",
      text,
      fields: [field("Kill its descendants too", family)],
      verb: "Kill",
      destroys: true,
      act,
    });
  }
}

function timeoutInput() {
  return h("input", { type: "number", value: 300, min: 1, required: true });
}
