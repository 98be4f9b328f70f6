// A login shell on a sandbox's terminal, through its agent. No answer is trusted, since each comes
// from a guest.

/** The limit on a message, which is far more than the agent puts in one. */
const MAX_FRAME_BYTES = 1 << 20;
const MAX_WAITING_INPUT = 1 << 20;
const MAX_REASON = 300;
/** How much output is taken between looks at the clock. */
const SLICE_BYTES = 1024;
const YIELD_AFTER_MS = 12;
const HEAD_BYTES = 5;

/** @typedef {{cols: number, rows: number}} Size */

export class Shell {
  /** The shell is named by a tag, since a pid could be another process's after a rollback. */
  #process = { tag: `console-${crypto.getRandomValues(new Uint32Array(2)).join("-")}` };
  #headers;
  #waiting = "";
  #isSending = false;
  #hasStarted = false;

  /**
   * Requests into the sandbox carry its token, and never the API key.
   * @param {string} sandbox
   * @param {string} token
   */
  constructor(sandbox, token) {
    this.#headers = { "E2b-Sandbox-Id": sandbox, "X-Access-Token": token };
  }

  /**
   * Joins the shell if it outlived its last connection, or else starts it. Returns when it exits.
   * @param {Size} size
   * @param {{opened(): void, wrote(bytes: Uint8Array): void}} listener
   * @param {AbortSignal} signal
   */
  async run(size, listener, signal) {
    const envs = { TERM: "xterm-256color", LANG: "C.UTF-8" };
    const start = {
      process: { cmd: "/bin/bash", args: ["-l"], envs },
      pty: { size },
      ...this.#process,
    };
    const joins = this.#hasStarted && (await this.resize(size));
    this.#hasStarted = true;
    const request = joins ? { process: this.#process } : start;
    const answer = await fetch(`/process.Process/${joins ? "Connect" : "Start"}`, {
      method: "POST",
      headers: { ...this.#headers, "Content-Type": "application/connect+json" },
      body: framed(request),
      signal,
    });
    if (!answer.ok || !answer.body) throw new Error(await refusal(answer));
    let yieldedAt = performance.now();
    for await (const { event, error } of frames(answer.body)) {
      if (error) throw new Error(String(error.message).slice(0, MAX_REASON));
      if (event?.start) listener.opened();
      if (event?.end) return;
      const bytes = Uint8Array.from(atob(event?.data?.pty ?? ""), (byte) => byte.charCodeAt(0));
      for (let at = 0; at <= bytes.length; at += SLICE_BYTES) {
        listener.wrote(bytes.subarray(at, at + SLICE_BYTES));
        // A flood must leave the page time to draw, and to take a Ctrl+C.
        if (performance.now() - yieldedAt < YIELD_AFTER_MS) continue;
        await new Promise((resolve) => setTimeout(resolve));
        signal.throwIfAborted();
        yieldedAt = performance.now();
      }
    }
    throw new Error("the connection ended");
  }

  /**
   * Sends input, one request at a time to keep its order. What overflows the queue is dropped.
   * @param {string} text
   */
  async type(text) {
    if (this.#waiting.length + text.length <= MAX_WAITING_INPUT) this.#waiting += text;
    if (this.#isSending) return;
    this.#isSending = true;
    while (this.#waiting) {
      const bytes = new TextEncoder().encode(this.#waiting);
      this.#waiting = "";
      const pty = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
      await this.#call("SendInput", { input: { pty } });
    }
    this.#isSending = false;
  }

  /** @param {Size} size */
  resize(size) {
    return this.#call("Update", { pty: { size } });
  }

  /** Kills the shell. The request is sent even if the page is closing. */
  kill() {
    return this.#call("SendSignal", { signal: "SIGNAL_SIGKILL" }, true);
  }

  /**
   * Returns whether the call worked. If the shell is gone, the output's stream says why.
   * @param {string} procedure
   * @param {object} fields
   */
  async #call(procedure, fields, keepalive = false) {
    const answer = await fetch(`/process.Process/${procedure}`, {
      method: "POST",
      headers: { ...this.#headers, "Content-Type": "application/json" },
      body: JSON.stringify({ process: this.#process, ...fields }),
      keepalive,
    }).catch(() => null);
    answer?.body?.cancel().catch(() => {});
    return answer?.ok ?? false;
  }
}

/** @param {object} message */
function framed(message) {
  const json = new TextEncoder().encode(JSON.stringify(message));
  const frame = new Uint8Array(HEAD_BYTES + json.length);
  new DataView(frame.buffer).setUint32(1, json.length);
  frame.set(json, HEAD_BYTES);
  return frame;
}

/**
 * The messages of a Connect stream.
 * @param {ReadableStream<Uint8Array>} body
 * @returns {AsyncGenerator<{event?: {start?: object, end?: object, data?: {pty?: string}}, error?: {message?: unknown}}>}
 */
export async function* frames(body) {
  const reader = body.getReader();
  const decoder = new TextDecoder();
  let buffered = new Uint8Array();
  try {
    for (let chunk; (chunk = (await reader.read()).value);) {
      const joined = new Uint8Array(buffered.length + chunk.length);
      joined.set(buffered);
      joined.set(chunk, buffered.length);
      buffered = joined;
      while (buffered.length >= HEAD_BYTES) {
        const end = HEAD_BYTES + new DataView(buffered.buffer, buffered.byteOffset).getUint32(1);
        if (end > MAX_FRAME_BYTES) throw new Error("the sandbox sent a message of over 1 MiB");
        if (buffered.length < end) break;
        yield JSON.parse(decoder.decode(buffered.subarray(HEAD_BYTES, end)));
        buffered = buffered.subarray(end);
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/**
 * Says why a request failed. Only the gateway's own answer is read: a guest's may have no end.
 * @param {Response} answer
 * @returns {Promise<string>}
 */
async function refusal(answer) {
  if (answer.headers.has("Forkyard-Answered-By")) return (await answer.json()).message;
  await answer.body?.cancel();
  return `the sandbox's agent answered ${answer.status}`;
}
