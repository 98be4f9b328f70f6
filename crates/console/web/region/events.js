// Reads server-sent events. A browser's own EventSource cannot send a key.

/**
 * @param {Response} answer
 * @returns {AsyncGenerator<{id?: string, event?: string, data?: string}>}
 */
export async function* events(answer) {
  if (!answer.body) return;
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffered = "";
  for (let piece; (piece = (await reader.read()).value) !== undefined;) {
    const blocks = (buffered + piece).split("\n\n");
    buffered = blocks.pop() ?? "";
    for (const block of blocks)
      yield Object.fromEntries(block.split("\n").map((line) => line.split(/: ?(.*)/s)));
  }
}
