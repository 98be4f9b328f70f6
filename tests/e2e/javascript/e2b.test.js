import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { after, before, describe, test } from "node:test";

import {
  CommandExitError,
  FileNotFoundError,
  NotFoundError,
  Sandbox,
  Secret,
  Template,
  TimeoutError,
  Volume,
} from "e2b";

import { PATIENCE_MS, preview, waitFor } from "./region.js";

const LASTING = { timeoutMs: 1_800_000, requestTimeoutMs: PATIENCE_MS };

const shell = async (sandbox, command) => (await sandbox.commands.run(command)).stdout.trim();

/** A process whose only copy of a random word is in its memory. It says the word at each line. */
async function remember(sandbox) {
  const script = "word=$RANDOM$RANDOM; while read -r file; do echo $word > $file; done";
  const keeper = await sandbox.commands.run(script, { background: true, stdin: true, timeoutMs: 0 });
  await keeper.disconnect();
  return async (from) => {
    const file = `/tmp/${randomBytes(8).toString("hex")}`;
    await from.commands.sendStdin(keeper.pid, `${file}\n`);
    return shell(from, `until [ -s ${file} ]; do sleep 0.05; done; cat ${file}`);
  };
}

let sandbox;
before(async () => {
  const metadata = { suite: "java script&=%" };
  sandbox = await Sandbox.create("base", { ...LASTING, metadata, envs: { GREETING: "héllo" } });
});
after(() => sandbox.kill());

describe("lifecycle", () => {
  test("info, listing and timeout", async () => {
    const info = await sandbox.getInfo();
    assert.equal(info.state, "running");
    const found = await Sandbox.list({ query: { metadata: info.metadata } }).nextItems();
    assert.deepEqual(found.map((row) => row.sandboxId), [sandbox.sandboxId]);
    assert.deepEqual(await Sandbox.list({ query: { metadata: { suite: "x" } } }).nextItems(), []);
    await sandbox.setTimeout(2 * LASTING.timeoutMs);
    assert.ok((await sandbox.getInfo()).endAt > info.endAt);
  });

  test("metrics", async () => {
    const row = await waitFor("a sample", async () => (await sandbox.getMetrics())[0]);
    assert.ok(row.memUsed > 0 && row.memUsed < row.memTotal);
  });

  test("an idempotency key makes one sandbox, and a kill ends it once", async () => {
    const options = { ...LASTING, idempotencyKey: randomBytes(8).toString("hex") };
    const made = await Sandbox.create(options);
    assert.equal((await Sandbox.create(options)).sandboxId, made.sandboxId);
    assert.equal(await made.isRunning(), true);
    assert.equal(await made.kill(), true);
    assert.equal(await made.kill(), false);
    assert.equal(await made.isRunning(), false);
    await assert.rejects(Sandbox.connect(made.sandboxId), NotFoundError);
  });

  test("what cannot be done is refused by name", async () => {
    await assert.rejects(Sandbox.create({ volumeMounts: { "/mnt": "data" } }), /volume data was not found/);
  });
});

describe("commands", () => {
  test("output, environment, folder and user", async () => {
    const chunks = [];
    const options = { cwd: "/tmp", envs: { WHO: "you" }, onStdout: (text) => chunks.push(text) };
    const result = await sandbox.commands.run("echo $GREETING $WHO $PWD; whoami >&2", options);
    assert.deepEqual([result.stdout, result.stderr], ["héllo you /tmp\n", "user\n"]);
    assert.equal(chunks.join(""), result.stdout);
    assert.equal((await sandbox.commands.run("whoami", { user: "root" })).stdout, "root\n");
  });

  test("a failure and a timeout", async () => {
    const exited = (error) => error instanceof CommandExitError && error.exitCode === 3;
    await assert.rejects(sandbox.commands.run("exit 3"), exited);
    await assert.rejects(sandbox.commands.run("sleep 600", { timeoutMs: 500 }), TimeoutError);
  });

  test("input, reattaching and killing", async () => {
    const started = await sandbox.commands.run("cat", { background: true, stdin: true });
    await started.disconnect();
    assert.ok((await sandbox.commands.list()).some(({ pid }) => pid === started.pid));
    const again = await sandbox.commands.connect(started.pid);
    await sandbox.commands.sendStdin(started.pid, "one ");
    const input = sandbox.commands.streamInput(started.pid);
    await input.send("two");
    await input.close();
    await sandbox.commands.closeStdin(started.pid);
    assert.equal((await again.wait()).stdout, "one two");

    const sleeper = await sandbox.commands.run("sleep 600", { background: true });
    assert.equal(await sleeper.kill(), true);
    await assert.rejects(sleeper.wait(), CommandExitError);
  });

  test("a PTY takes input and a new size", async () => {
    let screen = "";
    const onData = (bytes) => void (screen += Buffer.from(bytes));
    const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData });
    await sandbox.pty.resize(terminal.pid, { cols: 100, rows: 30 });
    await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
    assert.equal((await terminal.wait()).exitCode, 0);
    assert.match(screen, /30 100/);
  });

  test("git", async () => {
    await sandbox.git.init("repo", { initialBranch: "main" });
    await sandbox.files.write("repo/a.txt", "a");
    assert.equal((await sandbox.git.status("repo")).untrackedCount, 1);
    await sandbox.git.add("repo");
    await sandbox.git.commit("repo", "First", { authorName: "A", authorEmail: "a@example.com" });
    await sandbox.git.clone("/home/user/repo", { path: "copy" });
    assert.equal((await sandbox.git.branches("copy")).currentBranch, "main");
    assert.equal(await sandbox.files.read("copy/a.txt"), "a");
  });
});

describe("files", () => {
  test("write, list, move and remove", async () => {
    await sandbox.files.write([
      { path: "tree/é b.txt", data: "text" },
      { path: "tree/deep/c", data: "" },
    ]);
    const names = (await sandbox.files.list("tree", { depth: 2 })).map(({ name }) => name);
    assert.deepEqual(names, ["deep", "c", "é b.txt"]);
    await sandbox.files.rename("tree/é b.txt", "tree/b");
    assert.equal((await sandbox.files.getInfo("tree/b")).size, 4);
    assert.equal(await sandbox.files.makeDir("tree"), false);
    await sandbox.files.remove("tree");
    assert.equal(await sandbox.files.exists("tree"), false);
    await assert.rejects(sandbox.files.read("tree/b"), FileNotFoundError);
  });

  test("bytes stream both ways", async () => {
    const bytes = randomBytes(2 << 20);
    await sandbox.files.write("blob", new Blob([bytes]).stream(), { gzip: true });
    const stream = await sandbox.files.read("blob", { format: "stream" });
    assert.ok(bytes.equals(Buffer.from(await new Response(stream).arrayBuffer())));
  });

  test("a watch sees a new file", async () => {
    await sandbox.files.makeDir("watched/below");
    const events = [];
    const note = (event) => events.push(`${event.type} ${event.name}`);
    const watch = await sandbox.files.watchDir("watched", note, { recursive: true });
    await sandbox.files.write("watched/below/new", "x");
    await waitFor("the event", () => events.includes("write below/new"));
    await watch.stop();
    assert.equal(events[0], "create below/new");
  });

  test("a signed URL opens its own file until it expires", async () => {
    const body = new FormData();
    body.append("file", new Blob(["signed"]), "signed.txt");
    const upload = await fetch(await sandbox.uploadUrl("signed.txt"), { method: "POST", body });
    assert.equal(upload.status, 200, await upload.text());
    const url = await sandbox.downloadUrl("signed.txt", { useSignatureExpiration: 600 });
    assert.equal(await (await fetch(url)).text(), "signed");
    assert.equal((await fetch(url.replace("signed.txt", "blob"))).status, 401);
    const expired = await sandbox.downloadUrl("signed.txt", { useSignatureExpiration: -600 });
    assert.equal((await fetch(expired)).status, 401);
  });
});

describe("state", () => {
  let recall, word;
  before(async () => {
    recall = await remember(sandbox);
    word = await recall(sandbox);
  });

  test("forks have the parent's memory, and their own disks", async () => {
    const children = await sandbox.fork({ ...LASTING, count: 2 });
    for (const child of children) assert.ok(child instanceof Sandbox, child);
    await children[0].files.write("mine", "");
    for (const other of [children[1], sandbox]) assert.equal(await other.files.exists("mine"), false);
    assert.deepEqual(await Promise.all(children.map(recall)), [word, word]);
    await Promise.all(children.map((child) => child.kill()));
  });

  test("a named snapshot starts sandboxes until it is deleted", async () => {
    const { snapshotId } = await sandbox.createSnapshot({ name: "from-javascript" });
    const listed = await sandbox.listSnapshots().nextItems();
    assert.deepEqual(listed.map((row) => row.snapshotId), [snapshotId]);
    const restored = await Sandbox.create(snapshotId, LASTING);
    assert.equal(await recall(restored), word);
    await restored.kill();
    assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
    await assert.rejects(Sandbox.create(snapshotId), /not found/);
  });

  test("processes and preview URLs outlast a pause", async () => {
    await sandbox.files.write("site/index.html", "page");
    const serve = "python3 -m http.server 8000 --bind 127.0.0.1 --directory site";
    await (await sandbox.commands.run(serve, { background: true, timeoutMs: 0 })).disconnect();
    const url = `http://${sandbox.getHost(8000)}/`;
    await waitFor("the server", async () => (await preview(url)).status === 200);

    assert.equal(await sandbox.pause(), true);
    assert.equal(await sandbox.pause(), false);
    assert.equal((await sandbox.getInfo()).state, "paused");
    const resumed = await Sandbox.connect(sandbox.sandboxId, LASTING);
    assert.equal(await recall(resumed), word);
    assert.deepEqual(await preview(url), { status: 200, body: "page" });
  });

  test("a timeout can pause a sandbox, and use wakes it", async () => {
    const lifecycle = { onTimeout: "pause", autoResume: true };
    const sleeper = await Sandbox.create({ ...LASTING, lifecycle });
    await sleeper.files.write("kept", "yes");
    await sleeper.setTimeout(1000);
    await waitFor("the pause", async () => (await sleeper.getInfo()).state === "paused");
    assert.equal(await sleeper.files.read("kept"), "yes");
    await sleeper.kill();
  });
});

test("a secret is made, named in a rule, updated and destroyed", async () => {
  const { secretId } = await Secret.create("Token", "first", { metadata: { a: "b" } });
  const headers = { Authorization: `Bearer ${Secret.fill("token")}` };
  const rules = { "api.test": [{ transform: { headers } }] };
  await sandbox.updateNetwork({ allowOut: ["api.test"], rules });
  assert.deepEqual((await sandbox.getInfo()).network.allowOut, ["api.test"]);
  assert.equal((await Secret.update(secretId, "second")).version, 2);
  const [listed] = await Secret.list().nextItems();
  assert.deepEqual([listed.name, listed.metadata], ["token", { a: "b" }]);
  assert.deepEqual([await Secret.destroy("token"), await Secret.exists("token")], [true, false]);
});

test("a template is built, and its sandbox mounts a volume", async () => {
  await Template.build(Template().fromBaseImage().runCmd("echo built >note"), "noted");
  const volume = await Volume.create("data");
  await volume.writeFile("/given", "given");
  const sandbox = await Sandbox.create("noted", { ...LASTING, volumeMounts: { "/data": volume } });
  await shell(sandbox, "cat note /data/given >/data/both");
  await sandbox.kill();
  assert.equal(await volume.readFile("/both"), "built\ngiven");
});
