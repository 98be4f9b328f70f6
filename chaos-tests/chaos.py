"""Runs a region under load and faults, as root. `cargo xtask chaos` builds it and calls this."""

import argparse
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from findings import Findings
from region import Region
from rig.cluster import BASE_MEMORY_MIB

# The scenario is the first process in these namespaces, so the kernel ends all the rest with it.
ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask chaos", description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the build's folder")
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=0)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--upgrade-from", type=Path, help="roll from this binary, with no faults")
    parser.add_argument("--isolated-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    # The output paths are tried before the run, so that a wrong one does not waste it.
    try:
        arguments.json.touch()
        if arguments.keep:
            arguments.keep.mkdir(parents=True, exist_ok=True)
            if any(arguments.keep.iterdir()):
                parser.error(f"{arguments.keep} is not empty; give --keep a new folder")
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")
    return arguments


def outside(arguments: argparse.Namespace) -> int:
    logs = (arguments.keep or Path(tempfile.mkdtemp(prefix="forkyard-chaos-logs-"))).resolve()
    print(f"Seed {arguments.seed}; the logs are in {logs}", flush=True)
    with tempfile.TemporaryDirectory(prefix="forkyard-chaos-") as scratch:
        # The first start on a machine builds the template, from Debian's servers.
        options = ["--workers=1", "--accelerator=tcg", f"--base-memory-mib={BASE_MEMORY_MIB}"]
        binaries = [arguments.programs / "forkyard", arguments.upgrade_from]
        for n, binary in enumerate(filter(None, binaries)):
            with Region(binary.resolve(), Path(scratch, f"first-{n}"), options):
                pass
        again = [
            *sys.argv,
            f"--seed={arguments.seed}",
            f"--keep={logs}",
            f"--isolated-in={scratch}",
        ]
        command = ["setpriv", "--pdeathsig=KILL", *ISOLATE, sys.executable, *again]
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        status = subprocess.run(command, env=env).returncode
    if status == 0 and not arguments.keep:
        shutil.rmtree(logs)
    else:
        logs.chmod(0o755)
        print(f"The logs and the history of seed {arguments.seed} are in {logs}")
    return status


def inside(arguments: argparse.Namespace) -> int:
    # These are imported only now that the environment names no proxy, because the SDK would use
    # one.
    import scenario
    import upgrade.scenario

    if os.getpid() != 1:
        sys.exit("--isolated-in is for the harness's own use")
    logs = arguments.keep
    began = time.monotonic()
    findings = Findings(logs / "clients.log")
    try:
        programs = arguments.programs.resolve()
        scratch = arguments.isolated_in
        if old := arguments.upgrade_from:
            upgrade.scenario.run(programs, old.resolve(), scratch, logs, findings, arguments.seed)
        else:
            scenario.run(programs, scratch, logs, findings, arguments.seed, arguments.minutes)
    except Exception:
        findings.violation(f"the run could not go on: {traceback.format_exc()}")

    counts = {
        group: dict(sorted(it.items())) for group, it in sorted(findings.counts.items()) if it
    }
    seconds = round(time.monotonic() - began)
    gap = max(findings.write_gaps, default=None)
    report = {"seed": arguments.seed, "seconds": seconds, "violations": findings.violations}
    report |= {"longest_write_gap_seconds": gap, "write_gaps_seconds": findings.write_gaps}
    for file in [arguments.json, logs / "report.json"]:
        file.write_text(json.dumps(report | counts, indent=1) + "\n")
    for group, counted in counts.items():
        print(f"{group}: {', '.join(f'{name} {count}' for name, count in counted.items())}")
    if gap:
        print(f"The longest gap in writes after a lone kill of the leader: {gap} s")
    for violation in findings.violations:
        print(f"VIOLATION: {violation}")
    verdict = "FAILED" if findings.violations else "Every invariant held"
    print(f"{verdict}, in {seconds} s. Wrote {arguments.json}", flush=True)
    return 1 if findings.violations else 0


if __name__ == "__main__":
    parsed = parse()
    sys.exit(inside(parsed) if parsed.isolated_in else outside(parsed))
