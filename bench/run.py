"""Runs the benchmarks, as root. `cargo xtask bench` builds what they need and calls this."""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

from cases import control, depth, fanout, idle, large, remote, sizes, start
from harness import plots, report
from harness.bench import Bench
from limited_region import ON_DISK

CASES = {
    "start": start.run,
    "fanout": fanout.run,
    "large": large.run,
    "idle": idle.run,
    "remote": remote.run,
    "depth": depth.run,
    "sizes": sizes.run,
    "commits": control.commits,
    "scale": control.scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the build's folder")
    parser.add_argument("--plots", type=Path, required=True)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--only", type=str.lower, choices=CASES, action="append")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    # The output paths are tried before the run, so that a wrong one does not waste it.
    try:
        arguments.plots.mkdir(parents=True, exist_ok=True)
        arguments.json.touch()
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="forkyard-bench-", dir=ON_DISK) as scratch:
        bench = Bench(arguments.programs.resolve(), Path(scratch), arguments.quick)
        for name in dict.fromkeys(arguments.only or CASES):
            print(f"==> {name} ({time.monotonic() - began:.0f} s in)", flush=True)
            CASES[name](bench)
            # The figures are saved after each case, so that a failure loses only that case's.
            figures = bench.results.figures() | {"seconds": round(time.monotonic() - began)}
            arguments.json.write_text(json.dumps(figures, indent=1) + "\n")
    plots.draw(figures, arguments.plots)
    print(report.markdown(figures))
    print(f"Wrote {arguments.json}, and plots in {arguments.plots}, in {figures['seconds']} s.")


if __name__ == "__main__":
    main()
