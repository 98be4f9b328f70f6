// Reads server-sent events. A browser's own EventSource cannot send a key.

/**
 * @param {Response} answer
 * @returns {AsyncGenerator<{id?: string, event?: string, data?: string}>}
 */
export async function* events(answer) {
  if (!answer.body) return;
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let piece; (piece = (await reader.read()).value) !== undefined;) {
    const blocks = (held + piece).split("\n\n");
    held = blocks.pop() ?? "";
    for (const block of blocks)
      yield Object.fromEntries(block.split("\n").map((line) => line.split(/: ?(.*)/s)));
  }
}
