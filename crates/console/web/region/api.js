// Calls the public API with the user's key.

export class ApiError extends Error {
  /**
   * @param {number} status 0 if nothing answered.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {unknown} error
 * @param {number} status
 */
export function hasStatus(error, status) {
  return error instanceof ApiError && error.status === status;
}

/** @typedef {{signal?: AbortSignal, body?: object, headers?: Record<string, string>}} Options */

export class Api {
  #key;
  #keyRefused;

  /**
   * @param {string} key
   * @param {(refusal: ApiError) => void} keyRefused
   */
  constructor(key, keyRefused) {
    this.#key = key;
    this.#keyRefused = keyRefused;
  }

  /**
   * @param {string} method
   * @param {string} path
   * @param {Options} options
   */
  async send(method, path, { signal, body, headers } = {}) {
    const answer = await fetch(path, {
      method,
      headers: { "X-API-KEY": this.#key, "Content-Type": "application/json", ...headers },
      body: JSON.stringify(body),
      cache: "no-store",
      redirect: "error",
      signal,
    }).catch(() => {
      signal?.throwIfAborted();
      throw new ApiError(0, "the gateway does not answer");
    });
    if (answer.ok) return answer;
    const failure = await answer.json().catch(() => null);
    const refusal = new ApiError(
      answer.status,
      failure?.message ?? `the gateway answered ${answer.status}`,
    );
    if (answer.status === 401) this.#keyRefused(refusal);
    throw refusal;
  }

  /**
   * @template Answer
   * @param {string} path
   * @param {AbortSignal} [signal]
   * @returns {Promise<Answer>}
   */
  async get(path, signal) {
    return (await this.send("GET", path, { signal })).json();
  }

  /**
   * Reads a list a page at a time. A 429 is waited out, or a long list would never be finished.
   * @template Item
   * @param {string} path
   * @param {Record<string, string>} parameters
   * @param {AbortSignal} [signal]
   * @returns {AsyncGenerator<Item[]>}
   */
  async *pages(path, parameters, signal) {
    const query = new URLSearchParams({ limit: "1000", ...parameters });
    for (;;) {
      const answer = await this.send("GET", `${path}?${query}`, { signal }).catch((error) => {
        if (!hasStatus(error, 429)) throw error;
        return sleep(1000);
      });
      if (!answer) continue;
      yield await answer.json();
      const next = answer.headers.get("X-Next-Token");
      if (!next) return;
      query.set("nextToken", next);
    }
  }
}

/**
 * @param {number} ms
 * @returns {Promise<void>}
 */
export function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

/** @returns {Promise<unknown>} Resolves when the tab is in view. */
export async function inView() {
  if (!document.hidden) return;
  return new Promise((resolve) =>
    document.addEventListener("visibilitychange", resolve, { once: true }),
  );
}

/**
 * Calls `load` now, and again after each pause while the tab is in view.
 * @param {number} pauseMs
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} load
 * @param {(error: unknown) => void} report Receives each error, and null after a success.
 * @returns {() => void} A function that cuts the pause short.
 */
export function poll(pauseMs, signal, load, report) {
  let wake = () => {};
  (async () => {
    while (!signal.aborted) {
      const woken = new Promise((resolve) => (wake = () => resolve(null)));
      const error = await load().then(
        () => null,
        (error) => error,
      );
      if (!signal.aborted) report(error);
      await Promise.race([sleep(pauseMs), woken]);
      await inView();
    }
  })();
  return () => wake();
}
