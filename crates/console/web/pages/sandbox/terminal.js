// A shell in the sandbox. It starts when asked to, and is killed when the user leaves.

import { Display } from "../../terminal/display.js";
import { Shell } from "../../terminal/shell.js";
import { h, show } from "../../widgets/dom.js";
import { reason } from "../../widgets/format.js";
import { button, card } from "../../widgets/parts.js";
/** @import { Sandbox } from "../../region/answers.js" */

export class TerminalCard {
  #status = h("small", { role: "status" });
  #body = h("div");
  #open = button("Open a shell", () => this.#connect());
  element = card("Terminal", this.#body, this.#status, this.#open);
  /** @type {Display | undefined} */
  #display;
  /** @type {Shell | undefined} */
  #shell;
  #isConnected = false;
  #token = "";
  #id;
  #signal;

  /**
   * @param {string} id
   * @param {AbortSignal} signal
   */
  constructor(id, signal) {
    this.#id = id;
    this.#signal = signal;
    this.element.hidden = true;
    // A shell that has been cut off is not killed, since the request could wake the sandbox.
    const leave = () => this.#isConnected && this.#shell?.kill();
    signal.addEventListener("abort", leave);
    addEventListener("pagehide", leave, { signal });
  }

  /** @param {Sandbox | undefined} sandbox */
  set(sandbox) {
    this.#token = sandbox?.envdAccessToken ?? "";
    this.#open.disabled = sandbox?.state !== "running";
    this.element.hidden = !this.#token && !this.#display;
  }

  async #connect() {
    const display = (this.#display ??= this.#makeDisplay());
    const shell = (this.#shell ??= new Shell(this.#id, this.#token));
    this.#open.hidden = this.#isConnected = true;
    show(this.#status, "Connecting");
    const opened = () => {
      show(this.#status, "Connected. Shift+Tab leaves it.");
      display.focus();
      this.element.scrollIntoView({ block: "nearest" });
    };
    const ending = await shell
      .run(display.size, { opened, wrote: (bytes) => display.write(bytes) }, this.#signal)
      .then(
        () => "The shell has exited",
        (error) => `Cut off. ${reason(error)}`,
      );
    this.#open.hidden = this.#isConnected = false;
    show(this.#status, ending);
  }

  #makeDisplay() {
    /** @type {Display} */
    const display = new Display(
      {
        typed: (text) => void (this.#isConnected && this.#shell?.type(text)),
        resized: () => void (this.#isConnected && this.#shell?.resize(display.size)),
      },
      this.#signal,
    );
    this.#body.append(display.element);
    return display;
  }
}
