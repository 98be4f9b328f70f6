"""The benchmarks still run, and their children hold what they should. No time is judged here."""

import json
import os
import subprocess
import sys

from paths import CHECKOUT


def test_a_quick_run_gives_its_ratios_and_plots(binary, scratch):
    options = [f"--programs={binary.parent}", f"--plots={scratch}", f"--json={scratch}/run.json"]
    cases = ["--only=start", "--only=depth", "--only=commits", "--quick"]
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "tests/harness")}
    subprocess.run(
        [sys.executable, CHECKOUT / "bench/run.py", *options, *cases], env=env, check=True
    )
    figures = json.loads((scratch / "run.json").read_text())
    keys = ["create_vs_floor", "fork_vs_floor", "depth_50_vs_1", "commits_vs_etcd"]
    assert list(figures["ratios"]) == keys and min(figures["ratios"].values()) > 0
    assert figures["starts"]["fork"]["first_answer_ms"]["n"] == 3
    assert len(list(scratch.glob("*.svg"))) == 3
