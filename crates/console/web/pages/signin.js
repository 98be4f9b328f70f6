// Asks for an API key.

import { Session } from "../region/session.js";
import { field } from "../widgets/dialog.js";
import { h, show } from "../widgets/dom.js";
import { brand, errorMessage } from "../widgets/parts.js";

/**
 * @param {unknown} why Why the user is asked again.
 * @returns {Promise<Session>}
 */
export function signIn(why) {
  const key = h("input", { type: "password", required: true, autocomplete: "off" });
  const problem = h("div", {}, !!why && errorMessage(why));
  const submit = h("button", { class: "primary" }, "Sign in");
  const note = h("p", {}, "The key is kept until this tab is closed.");
  const form = h(
    "form",
    { class: "card signin" },
    brand(),
    field("API key", key),
    problem,
    submit,
    note,
  );
  document.title = "Forkyard";
  document.body.replaceChildren(form);
  key.focus();
  return new Promise((resolve) =>
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      submit.disabled = true;
      await Session.open(key.value.trim()).then(resolve, (error) =>
        show(problem, errorMessage(error)),
      );
      submit.disabled = false;
    }),
  );
}
