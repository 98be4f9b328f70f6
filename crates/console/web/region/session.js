// A key, what it may do, and what is kept up to date for as long as it is signed in.

import { Api, hasStatus } from "./api.js";
import { SandboxList } from "./sandbox-list.js";
/** @import { Team } from "./answers.js" */

const STORED_AS = "forkyard-key";

export class Session {
  #ending = new AbortController();
  signal = this.#ending.signal;
  team = "";
  reads = false;
  operates = false;
  /** @type {Error | undefined} Set if the gateway ended it. */
  refusal;

  /** @param {string} key */
  constructor(key) {
    this.api = new Api(key, (refusal) => this.end(refusal));
    this.sandboxList = new SandboxList(this.api);
  }

  /** @param {string} key */
  static async open(key) {
    if (!/^[ -~]+$/.test(key)) throw new Error("an API key has only printable ASCII characters");
    const session = new Session(key);
    const ask = (/** @type {string} */ path) =>
      session.api
        .get(path)
        .catch((error) => (hasStatus(error, 403) ? null : Promise.reject(error)));
    const starts = await ask("/region/starts");
    // Without a leader no team is known, and that is when an operator needs the overview most.
    const team = await ask("/team").catch((error) =>
      starts && hasStatus(error, 503) ? {} : Promise.reject(error),
    );
    if (!team && !starts)
      throw new Error("the console needs a key with the scope read, write or operator");
    session.team = /** @type {Team | null} */ (team)?.name ?? "";
    session.reads = !!team;
    session.operates = !!starts;
    sessionStorage.setItem(STORED_AS, key);
    if (session.reads) session.sandboxList.follow(session.signal);
    return session;
  }

  /** With the key that this tab had before it was reloaded. */
  static async resume() {
    const key = sessionStorage.getItem(STORED_AS);
    return key ? Session.open(key) : undefined;
  }

  /** @param {Error} [refusal] */
  end(refusal) {
    if (this.signal.aborted) return;
    this.refusal = refusal;
    sessionStorage.removeItem(STORED_AS);
    this.#ending.abort();
  }
}
