// Run by `test_tls.py`, with the SDK pointed at a gateway that serves TLS.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { Sandbox } from "e2b";

for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL"]) {
  assert.match(process.env[name] ?? "", /^https:\/\/127\.0\.0\.1:\d+$/, `${name} is not loopback`);
}
const patient = { requestTimeoutMs: 120_000 };

const sandbox = await Sandbox.create("base", patient);
let streamed = "";
const onStdout = (text) => void (streamed += text);
await sandbox.commands.run("echo one; echo two", { onStdout, ...patient });
assert.equal(streamed, "one\ntwo\n");

const data = randomBytes(1 << 20).toString("base64");
await sandbox.files.write("data", data, patient);
assert.ok((await sandbox.files.read("data", patient)) === data);
await sandbox.kill();
