"""Variants of a built template through two gateways, and snapshots that boot at another size."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox, Template, wait_for_port

from builds import build
from gateways import SECOND_URL, second_gateway
from guest_size import assert_size
from sandboxes import LIFETIME_SECONDS, shell

# The server refuses to start in a guest that has under 300 MiB.
SERVER = """[ $(awk '/MemTotal/ { print $2 }' /proc/meminfo) -gt 300000 ] || exit 7
cat /proc/sys/kernel/random/uuid >launch; nproc >started; exec python3 -m http.server 8000"""


def test_a_built_template_and_its_snapshots_start_at_other_sizes(region, command_line, scratch):
    recipe = Template().from_template("base").run_cmd("head -c 4M /dev/urandom >data")
    build(recipe.set_start_cmd(SERVER, wait_for_port(8000)), "app")
    key = {"X-API-KEY": region.env["E2B_API_KEY"]}

    def post(url=region.env["E2B_API_URL"], **body):
        body = {"templateID": "app", "timeout": LIFETIME_SECONDS} | body
        return region.http.post(f"{url}/v2/sandboxes", json=body, headers=key)

    def connect(answer):
        return Sandbox.connect(answer.raise_for_status().json()["sandboxID"])

    size = {"cpuCount": 2, "memoryMB": 1024, "diskSizeMB": 8192}
    with second_gateway(region, scratch) as on_its_host, ThreadPoolExecutor() as pool:
        began = time.monotonic()
        crowd = [pool.submit(post, **size) for _ in range(2)]
        crowd.append(pool.submit(on_its_host, post, SECOND_URL, **size))
        answers = [it.result() for it in crowd]
        first_seconds = time.monotonic() - began
    answers.append(post(**size))
    own_size = post()
    print(f"first {first_seconds:.2f} s, later {answers[-1].elapsed}, own {own_size.elapsed}")

    sandboxes = [connect(answer) for answer in answers]
    assert len({shell(it, "cat launch") for it in sandboxes}) == 1
    sandbox = sandboxes[0]
    assert_size(region, sandbox, 2, 1024, 8192)
    assert sandbox.get_info().template_id == "app"
    assert shell(sandbox, "curl -s localhost:8000/started") == "2"
    checksum = shell(connect(own_size), "sha256sum data")
    assert shell(sandbox, "sha256sum data") == checksum

    failed = post(memoryMB=256)
    assert failed.status_code == 500
    assert re.search("did not start at that size: the start command ended.*7", failed.text)
    assert len(region.api("GET", "/v2/sandboxes").json()) == 5

    checksums = shell(sandbox, "head -c 4M /dev/urandom >own; sha256sum data own")
    snapshot = command_line("snapshot", sandbox.sandbox_id)
    assert "lose its processes" in command_line.refusal("create", snapshot, "--cpus=1")
    assert "cannot shrink" in command_line.refusal("create", snapshot, "--disk-mib=4096")
    body = {"from_snapshot": snapshot, "cpu": 1, "disk_mb": 12288, "reboot": True}
    bearer = {"Authorization": f"Bearer {key['X-API-KEY']}"}
    made = region.api("POST", "/v1/sandboxes", json=body, headers=bearer).raise_for_status()
    booted = Sandbox.connect(made.json()["id"])
    # The pause shows that a capture records the new size.
    command_line("pause", booted.sandbox_id)
    command_line("resume", booted.sandbox_id)
    assert_size(region, booted, 1, 1024, 12288)
    assert shell(booted, "sha256sum data own") == checksums
    assert shell(booted, "curl -s localhost:8000/started") == "1"
    command_line("snapshot", "rm", snapshot)
