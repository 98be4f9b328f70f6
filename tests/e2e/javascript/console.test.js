// The parts of the web console that need no browser.

import assert from "node:assert/strict";
import { test } from "node:test";

import { events } from "../../../crates/console/web/region/events.js";
import { MAX_INDENT, branches } from "../../../crates/console/web/region/family.js";
import { Emulator } from "../../../crates/console/web/terminal/emulator.js";
import { pasted, pressed } from "../../../crates/console/web/terminal/keys.js";
import { MAX_SCROLLBACK } from "../../../crates/console/web/terminal/screen.js";
import { frames } from "../../../crates/console/web/terminal/shell.js";

const bytesOf = (text) => new TextEncoder().encode(text);
const byteByByte = (text) => Array.from(bytesOf(text), (byte) => Uint8Array.of(byte));

function shown(output) {
  const emulator = new Emulator(10, 3, () => {});
  byteByByte(output).forEach((byte) => emulator.write(byte));
  return emulator.screen.lines.map(String);
}

test("a terminal wraps, scrolls, moves and erases, however its output is split", () => {
  assert.deepEqual(shown("0123456789é"), ["0123456789", "é", ""]);
  assert.deepEqual(shown("a\r\nb\r\nc\r\nd"), ["b", "c", "d"]);
  assert.deepEqual(shown("abcdef\x1b[1;3H\x1b[K\x1b[3;2Hx"), ["ab", "", " x"]);
  assert.deepEqual(shown("abcdef\r\x1b[2P\x1b[@"), [" cdef", "", ""]);
  assert.deepEqual(shown("123456789漢"), ["123456789", "漢", ""]);
  assert.deepEqual(shown("shell\x1b[?1049h\x1b[Heditor\x1b[?1049l!"), ["shell!", "", ""]);
});

test("a terminal drops titles, links and marks that reorder text", () => {
  assert.deepEqual(shown("\x1b]0;title\x07a\x1b]8;;x\x1b\\b\u202ec"), ["abc", "", ""]);
});

test("no output takes a terminal past its bounds", () => {
  const pieces = [
    ..."@ABCDEFGHJKLMPSTXZbdmrhl;0129?漢\u0301\n\n\t\b",
    "65535",
    "\x1b",
    ...Array(9).fill("\x1b["),
  ];
  const emulator = new Emulator(20, 5, () => {});
  for (let step = 0, seed = 1; step < 200_000; step++) {
    seed = (seed * 48271) % 0x7fffffff;
    emulator.write(bytesOf(pieces[seed % pieces.length]));
    if (step % 1000 === 0) emulator.resize(2 + (seed % 30), 2 + (seed % 7));
    const { lines, rows, columns, row, scrollback } = emulator.screen;
    assert.ok(
      lines.length === rows && row < rows && scrollback.length <= MAX_SCROLLBACK,
      `step ${step}`,
    );
    assert.ok(
      lines.every(({ cells }) => cells.length <= columns),
      `step ${step}`,
    );
  }
});

test("keys and pastes are spelt as xterm does", () => {
  assert.equal(pressed({ key: "c", ctrlKey: true }, false), "\x03");
  assert.equal(pressed({ key: "ArrowUp" }, true), "\x1bOA");
  assert.equal(pressed({ key: "Tab", shiftKey: true }, false), null);
  assert.equal(pasted("a\r\nb\x1b[201~", true), "\x1b[200~a\rb[201~\x1b[201~");
});

test("a message that claims to be huge is refused before it is read", async () => {
  await assert.rejects(
    Array.fromAsync(frames(ReadableStream.from([Uint8Array.of(0, 255, 0, 0, 0)]))),
    /1 MiB/,
  );
});

test("events are read however they are split", async () => {
  const body = ReadableStream.from(
    byteByByte('id: 1\n\n:\n\nid: 2\ndata: {"text": "é\u2028"}\n\nevent: gap\n\nid: 3'),
  );
  const read = (await Array.fromAsync(events(new Response(body)))).map(
    ({ id, event, data }) => data ?? id ?? event,
  );
  assert.deepEqual(read, ["1", undefined, '{"text": "é\u2028"}', "gap"]);
});

test("a tree keeps the ancestors of what is wanted, and leaves out what is folded", () => {
  const oldestFirst = [
    ["b", "a"],
    ["c", "a"],
    ["d", "b"],
    ["e", null],
  ];
  const sandboxes = oldestFirst.map(([sandboxID, parentID]) => ({ sandboxID, parentID })).reverse();
  const laid = (wanted, folded) =>
    branches(
      { sandboxes, ancestors: new Map() },
      ({ sandboxID }) => wanted.includes(sandboxID),
      new Set(folded),
    ).map(({ id, rails }) => rails.map((continues) => (continues ? "|" : ".")).join("") + id);
  assert.deepEqual(laid("bcde", ""), ["e", "a", "|b", "|.d", ".c"]);
  assert.deepEqual(laid("d", ""), ["a", ".b", "..d"]);
  assert.deepEqual(laid("bcde", "b"), ["e", "a", "|b", ".c"]);
});

test("a line of 50,000 generations is laid out", () => {
  const sandboxes = Array.from({ length: 50_000 }, (_, at) => ({
    sandboxID: `s${at}`,
    parentID: at ? `s${at - 1}` : null,
  }));
  const last = branches({ sandboxes, ancestors: new Map() }, () => true, new Set()).at(-1);
  assert.deepEqual([last.generation, last.rails.length], [49_999, MAX_INDENT]);
});
