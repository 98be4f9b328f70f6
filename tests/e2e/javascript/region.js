// The region that `test_javascript.py` names in the environment.

import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

// Without these, the SDKs would call their makers' hosted services.
for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "PANDASTACK_API"]) {
  assert.match(process.env[name] ?? "", /^http:\/\/127\.0\.0\.1:\d+$/, `${name} is not loopback`);
}

/** Emulated guests on a busy host are slow. */
export const PATIENCE_MS = 120_000;

/** The first true value that `probe` gives. */
export async function waitFor(what, probe) {
  const deadline = Date.now() + PATIENCE_MS;
  for (;;) {
    const value = await probe();
    if (value) return value;
    assert.ok(Date.now() < deadline, `waited too long for ${what}`);
    await sleep(50);
  }
}

/** Gets a preview URL from the gateway, since not every resolver knows `*.localhost`. */
export async function preview(url) {
  const { host, pathname } = new URL(url);
  const request = http.get(new URL(pathname, process.env.E2B_API_URL), { headers: { host } });
  const [response] = await once(request, "response");
  return { status: response.statusCode, body: await text(response) };
}
