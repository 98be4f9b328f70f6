// Numbers and times, as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const TENTHS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });
const CALENDAR = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const MIB = 2 ** 20;

/** @param {number} value */
export function number(value) {
  return (value < 100 ? TENTHS : WHOLE).format(value);
}

/**
 * @param {number} count
 * @param {string} one
 */
export function counted(count, one, many = `${one}s`) {
  return `${number(count)} ${count === 1 ? one : many}`;
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 5);
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${number(ms)} ms`;
  if (ms < 60e3) return `${number(ms / 1000)} s`;
  if (ms < 3600e3) return `${Math.round(ms / 60e3)} min`;
  return ms < 48 * 3600e3 ? `${number(ms / 3600e3)} h` : `${Math.round(ms / 86400e3)} days`;
}

/** @param {string | number} time */
export function relative(time) {
  const ahead = new Date(time).getTime() - Date.now();
  if (Math.abs(ahead) < 60e3) return ahead > 5000 ? "in under a minute" : "just now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

/** @param {string | number} time */
export function clock(time) {
  return CLOCK.format(new Date(time));
}

/** @param {string | number} time */
export function dayAndClock(time) {
  return `${DAY.format(new Date(time))} ${clock(time)}`;
}

/** @param {string | number} time */
export function date(time) {
  return CALENDAR.format(new Date(time));
}

/** @param {unknown} error */
export function reason(error) {
  const text = error instanceof Error ? error.message : String(error);
  return text.charAt(0).toUpperCase() + text.slice(1);
}
