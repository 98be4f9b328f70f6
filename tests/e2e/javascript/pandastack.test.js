import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { AuthError, Client, CommandError, NotFoundError, SandboxTimeout } from "@pandastack/sdk";

import { PATIENCE_MS, preview, waitFor } from "./region.js";

const client = new Client({ timeoutMs: PATIENCE_MS });
// This SDK does not read the variable itself.
client.previewHost = process.env.PANDASTACK_PREVIEW_HOST;

const status = async ({ id }) => (await client.sandboxes.get(id)).status;

let sandbox;
before(async () => {
  sandbox = await client.sandboxes.create({ metadata: { suite: "js" } });
});
after(() => sandbox.kill());

test("refusals name their cause", async () => {
  await assert.rejects(new Client({ apiKey: "wrong" }).sandboxes.list(), AuthError);
  await assert.rejects(client.sandboxes.create({ template: "browser" }), /browser was not found.*base/);
  await assert.rejects(client.apps.list(), /apps are not supported/);
  await assert.rejects(sandbox.createCodeContext(), /template build code-interpreter/);
});

test("listing and lifecycle", async () => {
  const listed = (await client.sandboxes.list()).find(({ id }) => id === sandbox.id);
  assert.deepEqual([listed.template, listed.info.metadata], ["base", { suite: "js" }]);
  await sandbox.setTtl(900);
  const { ttl_seconds, persistent } = await sandbox.lifecycle();
  assert.deepEqual([ttl_seconds, persistent], [900, false]);
});

test("exec", async () => {
  const result = await sandbox.exec("whoami; echo é >&2; exit 3");
  assert.deepEqual([result.stdout, result.stderr, result.exitCode], ["root\n", "é\n", 3]);
  await assert.rejects(sandbox.exec("false", { check: true }), CommandError);
  await assert.rejects(sandbox.exec("sleep 600", { timeoutSeconds: 1 }), SandboxTimeout);
  assert.equal((await sandbox.runCode("print(6 * 7)", "python")).stdout, "42\n");
});

test("streamed exec", async () => {
  let [stdout, stderr] = ["", ""];
  const exitCode = await sandbox.execStream("echo one; echo two >&2; exit 4", {
    onStdout: (chunk) => (stdout += chunk),
    onStderr: (chunk) => (stderr += chunk),
  });
  assert.deepEqual([stdout, stderr, exitCode], ["one\n", "two\n", 4]);
  await assert.rejects(sandbox.execStream("sleep 600", { timeoutSeconds: 1 }), SandboxTimeout);
});

test("a stream whose sandbox is killed is not a success", async () => {
  const doomed = await sandbox.fork();
  let killed;
  const onStdout = () => (killed = doomed.kill());
  await assert.rejects(doomed.execStream("echo up; sleep 600", { onStdout }), /outcome is unknown/);
  await killed;
});

test("filesystem", async () => {
  const path = "/workspace/a b/é&.txt";
  assert.deepEqual(await sandbox.filesystem.write(path, "héllo"), { path, bytes: 6 });
  assert.equal(await sandbox.filesystem.read(path), "héllo");
  const [entry] = await sandbox.filesystem.list("/workspace");
  assert.deepEqual([entry.path, entry.is_dir], ["/workspace/a b", true]);
  assert.equal((await sandbox.filesystem.stat(path)).size, 6);
  assert.equal(await sandbox.filesystem.exists("/workspace/none"), false);
});

test("logs", async () => {
  await sandbox.exec("echo logged-$((6 * 7))");
  assert.ok((await Array.fromAsync(sandbox.logs({ stream: "stdout" }))).includes("logged-42"));
  for await (const line of sandbox.logs({ follow: true })) {
    if (line === "logged-42") return;
  }
  assert.fail("the stream ended");
});

test("explore keeps the winner alone", async () => {
  const result = await sandbox.explore(["exit 1", "echo won > /root/answer"]);
  assert.deepEqual(result.errors, []);
  assert.deepEqual(result.winnerOutcome.filesChanged, ["/root/answer"]);
  await assert.rejects(client.sandboxes.get(result.reaped[0]), NotFoundError);
  assert.equal(await result.winner.filesystem.read("/root/answer"), "won\n");
  assert.equal(await sandbox.filesystem.exists("/root/answer"), false);
  await result.winner.kill();
});

test("a snapshot starts sandboxes until it is deleted", async () => {
  await sandbox.filesystem.write("/dev/shm/memory", "kept");
  const { id } = await sandbox.snapshot();
  assert.equal((await client.snapshots.get(id)).sandbox_id, sandbox.id);
  const restored = await client.sandboxes.create({ fromSnapshot: id });
  assert.equal(await restored.filesystem.read("/dev/shm/memory"), "kept");
  await restored.kill();
  await client.snapshots.delete(id);
  assert.deepEqual(await client.snapshots.list({ sandbox_id: sandbox.id }), []);
});

test("a preview URL wakes a hibernated sandbox", async () => {
  await sandbox.filesystem.write("/site/index.html", "page");
  await sandbox.exec("python3 -m http.server 8000 --directory /site &");
  await waitFor("the server", async () => (await sandbox.previewUrls())[8000]);
  await sandbox.hibernate();
  assert.equal(await status(sandbox), "hibernated");
  assert.deepEqual(await preview(sandbox.previewUrl(8000, "http")), { status: 200, body: "page" });
  assert.equal(await status(sandbox), "running");
});
