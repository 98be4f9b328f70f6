"""Forks a warm sandbox on its host and on another, through the unmodified E2B SDK.

Usage: demo.py FORKYARD_BINARY, as root. Every figure is measured in this run, and a claim that
turns out false ends it with an error.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

from e2b import Sandbox

from region import MIB, Region
from sandboxes import ask_keeper, create, fork, shell, start_keeper

DATA_MIB = 128
PLACEMENTS = ["same-host", "same-host", "other-host", "other-host"]
WORKERS = ["worker-1", "worker-2"]

MAKE_REPOSITORY = """
git init -q -b main project && cd project && cp -r /usr/lib/python3*/json . &&
git config user.name Agent && git config user.email agent@localhost &&
git add . && git commit -qm 'Import a JSON library'
"""


def check(text: str, is_true: bool) -> None:
    if not is_true:
        sys.exit(f"  FALSE: {text}")
    print(f"  ok: {text}")


def mib(count: float) -> str:
    return f"{count / MIB:.1f} MiB"


def state(sandbox: Sandbox) -> tuple[str, str]:
    """The checksum of the long-lived process's memory, and the repository's last commit."""
    return ask_keeper(sandbox, "checksum"), shell(sandbox, "git -C project rev-parse --short HEAD")


def show_states(sandboxes: dict[str, Sandbox]) -> list[tuple[str, str]]:
    states = {name: state(sandbox) for name, sandbox in sandboxes.items()}
    for name, (memory, commit) in states.items():
        print(f"  {name:8} memory {memory}  commit {commit}")
    return list(states.values())


def warm(region: Region) -> Sandbox:
    print(
        f"\nWarming a sandbox: a git repository, and a process with {DATA_MIB} MiB of random data"
    )
    started = time.monotonic()
    parent = create()
    took = time.monotonic() - started
    worker = region.worker_of(parent.sandbox_id)
    [info] = (key for key in region.samples(worker) if key.startswith("forkyard_worker_info"))
    labels = dict(re.findall(r'(\w+)="([^"]*)"', info))
    print(f"  {parent.sandbox_id} was created on {worker} in {took * 1000:.0f} ms")
    print(f"  VMM: {labels['vmm']} {labels['vmm_version']}; accelerator: {labels['accelerator']}")
    if labels["accelerator"] == "tcg":
        print("  (No guest boots under KVM here, so guests are emulated and much slower.)")
    shell(parent, MAKE_REPOSITORY)
    start_keeper(parent, DATA_MIB)
    return parent


def fork_four(region: Region, parent: Sandbox, home: str, away: str) -> dict[str, Sandbox]:
    print("\nForking it while it runs, twice on its host and twice on another")
    print(f"  {'':8} {'worker':9} {'fork':>9} {'paused':>9} {'uploaded':>11} {'streamed':>11}")

    def totals() -> list[float]:
        return [
            region.metric(home, "forkyard_capture_pause_seconds_sum"),
            region.metric(home, "forkyard_store_written_bytes_total"),
            region.fetched_bytes(away),
        ]

    children = {}
    workers = []
    uploads = []
    streams = []
    for number, placement in enumerate(PLACEMENTS, 1):
        before = totals()
        started = time.monotonic()
        child = children[f"fork {number}"] = fork(parent, placement)
        took = time.monotonic() - started
        shell(child, "true")
        if placement == "other-host":
            region.wait_until_durable(child.sandbox_id)
        pause, uploaded, streamed = (now - then for now, then in zip(totals(), before, strict=True))
        workers.append(region.worker_of(child.sandbox_id))
        uploads.append(uploaded)
        streams.append(streamed)
        print(
            f"  fork {number:<3} {workers[-1]:9} {took * 1000:6.0f} ms {pause * 1000:6.1f} ms"
            f" {mib(uploaded):>11} {mib(streamed):>11}"
        )
    print("  (fork: the SDK's call; paused: the parent; streamed: up to the first command's end)")
    check("two are on the parent's worker, two on the other", workers == [home, home, away, away])
    check("the forks on the parent's worker uploaded nothing", uploads[:2] == [0, 0])
    check("the first to leave ran before most of its memory came", 0 < streams[2] < uploads[2] / 2)
    check("the second to leave uploaded only what had changed", uploads[3] < uploads[2] / 2)
    return children


def show_sharing(region: Region, worker: str) -> None:
    vmms = region.vmms(worker)
    mapped = sum(vmm.memory("RssShmem") for vmm in vmms)
    resident = sum(vmm.memory("Pss_Shmem") for vmm in vmms)
    private = sum(vmm.memory("RssAnon") for vmm in vmms)
    print(
        f"  {worker}: guests map {mib(mapped)} of snapshots,"
        f" which the host holds in {mib(resident)};"
        f" its {len(vmms)} VMMs, spares included, have {mib(private)} of their own"
    )
    check(f"{mib(mapped - resident)} is saved by sharing", mapped - resident > 0.9 * DATA_MIB * MIB)


def demonstrate(region: Region) -> None:
    parent = warm(region)
    original = state(parent)
    home = region.worker_of(parent.sandbox_id)
    [away] = (worker for worker in WORKERS if worker != home)
    read_before = region.fetched_bytes(away)
    children = fork_four(region, parent, home, away)
    family = {"parent": parent} | children

    print("\nEach asks its copy of the process to read all of its memory")
    check("all have the parent's memory and files", set(show_states(family)) == {original})
    streamed = region.fetched_bytes(away) - read_before
    check(f"{away} has now streamed {mib(streamed)} on demand", streamed >= DATA_MIB * MIB)

    print("\nWhat that costs in memory")
    for worker in (home, away):
        show_sharing(region, worker)

    print("\nEach fork changes its memory and makes a commit")
    for name, child in children.items():
        ask_keeper(child, "scribble")
        shell(child, f"cd project && echo '# {name}' >>json/tool.py && git commit -qam '{name}'")
    states = show_states(family)
    check("no two are alike", all(len(set(part)) == 5 for part in zip(*states, strict=True)))
    check("the parent is as it was", states[0] == original)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="forkyard-demo-") as scratch:
        print("Starting a region: three control nodes, a gateway and two workers", flush=True)
        options = ["--controls=3", f"--workers={len(WORKERS)}", "--worker-memory-mib=4096"]
        with Region(Path(sys.argv[1]).resolve(), Path(scratch, "region"), options) as region:
            try:
                demonstrate(region)
            except Exception:
                for log in sorted(region.folder.glob("*.log")):
                    print(*log.read_text().splitlines()[-10:], sep="\n", file=sys.stderr)
                raise
    print("\nEvery claim held. docs/quickstart.md shows how to keep a region running.")


if __name__ == "__main__":
    main()
