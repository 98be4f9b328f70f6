// A dialog that asks before an action, and stays open to say why the action failed.

import { h, show } from "./dom.js";
import { button, errorMessage } from "./parts.js";
/** @import { Child } from "./dom.js" */

/**
 * @param {object} question
 * @param {string} question.title
 * @param {string} question.text
 * @param {Child[]} [question.fields]
 * @param {string} question.verb
 * @param {boolean} [question.destroys] If true, the focus starts on Cancel, so Enter cancels.
 * @param {() => Promise<unknown>} question.act
 * @returns {Promise<void>} Resolves when the dialog has closed.
 */
export function ask({ title, text, fields = [], verb, destroys = false, act }) {
  const cancel = button("Cancel", () => dialog.close());
  const confirm = h("button", { class: destroys ? "primary danger" : "primary" }, verb);
  const problem = h("div");
  const buttons = h("footer", {}, cancel, confirm);
  const form = h("form", {}, h("h2", {}, title), h("p", {}, text), ...fields, problem, buttons);
  const dialog = h("dialog", { "aria-label": title }, form);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    // A request goes on once it is sent, so there is nothing left to cancel.
    confirm.disabled = cancel.disabled = true;
    show(problem);
    try {
      await act();
      dialog.close();
    } catch (error) {
      show(problem, errorMessage(error));
      confirm.disabled = cancel.disabled = false;
    }
  });
  document.body.append(dialog);
  dialog.showModal();
  if (destroys) cancel.focus();
  else if (fields.length === 0) confirm.focus();
  addEventListener("hashchange", () => dialog.close(), { once: true });
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.remove())));
}

/**
 * @param {string} label
 * @param {HTMLElement} input
 */
export function field(label, input) {
  return h("label", {}, h("span", {}, label), input);
}
