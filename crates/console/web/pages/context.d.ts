import type { Session } from "../region/session.js";

/** What a page is given. This file is not served. */
export interface PageContext {
  session: Session;
  query: URLSearchParams;
  /** Aborts when the user leaves the page. */
  signal: AbortSignal;
  /** Returns a function that shows one task's error above the page. Passing null clears it. */
  reporter(): (error: unknown) => void;
}
