import type { Session } from "../region/session.js";

/** What a page is given. This file is not served. */
export interface PageContext {
  session: Session;
  query: URLSearchParams;
  /** Aborts when the user leaves the page. */
  signal: AbortSignal;
  /** Gives a place above the page for one task's error, which null clears. */
  reporter(): (error: unknown) => void;
}
