// Signs the user in, and shows the page that the address names.

import { overview } from "./pages/overview.js";
import { sandbox } from "./pages/sandbox.js";
import { sandboxes } from "./pages/sandboxes.js";
import { signIn } from "./pages/signin.js";
import { snapshots } from "./pages/snapshots.js";
import { tree } from "./pages/tree.js";
import { Session } from "./region/session.js";
import { h, show } from "./widgets/dom.js";
import { badge, brand, button, empty, errorMessage } from "./widgets/parts.js";
/** @import { PageContext } from "./pages/context.js" */

/** @type {{path: string, title: string, isFor(session: Session): boolean, page(context: PageContext): Node[]}[]} */
const SECTIONS = [
  { path: "overview", title: "Overview", page: overview, isFor: (session) => session.operates },
  { path: "sandboxes", title: "Sandboxes", page: sandboxes, isFor: () => true },
  { path: "tree", title: "Fork tree", page: tree, isFor: (session) => session.reads },
  { path: "snapshots", title: "Snapshots", page: snapshots, isFor: (session) => session.reads },
];

/** @param {Session} session */
function frame(session) {
  const sections = SECTIONS.filter((section) => section.isFor(session));
  const links = h("nav");
  const liveness = h("span", { role: "status" });
  const main = h("main");
  const who = h("span", { class: "who" }, session.team ? `Team ${session.team}` : "Operator");
  const leave = button("Sign out", () => session.end(), "quiet");
  document.body.replaceChildren(
    h("header", { class: "bar" }, brand(), links, liveness, who, leave),
    main,
  );
  const { sandboxList } = session;
  if (session.reads)
    sandboxList.watch(session.signal, () => show(liveness, badge(sandboxList.state)));

  let navigation = new AbortController();
  const route = () => {
    navigation.abort();
    navigation = new AbortController();
    const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
    const [name, id] = path.split("/");
    const section = name ? sections.find(({ path }) => path === name) : sections[0];
    const link = (/** @type {typeof SECTIONS[0]} */ it) =>
      h("a", { href: `#/${it.path}`, "aria-current": it === section && "page" }, it.title);
    show(links, ...sections.map(link));
    document.title = `${id || section?.title || "Not found"} · Forkyard`;
    if (!section)
      return main.replaceChildren(empty("There is no such page", "Or this key may not see it."));

    const signal = AbortSignal.any([navigation.signal, session.signal]);
    const errors = h("div", { class: "troubles" });
    const reporter = () => {
      const place = errors.appendChild(h("div"));
      return (/** @type {unknown} */ error) => show(place, !!error && errorMessage(error));
    };
    const context = { session, signal, reporter, query: new URLSearchParams(query) };
    main.replaceChildren(
      errors,
      ...(name === "sandboxes" && id ? sandbox(context, id) : section.page(context)),
    );
    scrollTo(0, 0);
  };
  addEventListener("hashchange", route, { signal: session.signal });
  route();
}

/** @param {unknown} [why] Why the last key stopped working. */
async function start(why) {
  const session =
    (await Session.resume().catch((error) => void (why = error))) ?? (await signIn(why));
  session.signal.addEventListener("abort", () => start(session.refusal));
  frame(session);
}

start();
