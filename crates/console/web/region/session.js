// A signed-in key: what it may do, and the data that is kept up to date while it is signed in.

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
  /** @type {Error | undefined} The gateway's refusal, if that ended the session. */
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

  /** Signs in with the key that this tab had before it was reloaded, if it had one. */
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
