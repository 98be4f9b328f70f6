"""A release build from nothing, so only `cargo xtask test --long` runs it."""

import os
import shutil
import subprocess

from paths import CHECKOUT
from region import Region
from sandboxes import create, fork, shell


def test_a_binary_installed_from_git_forks_outside_the_checkout(scratch):
    # Under sudo the toolchain is still the caller's, and so are the files that Cargo writes.
    caller = os.environ.get("SUDO_USER")
    as_caller = ["runuser", "--user", caller, "--"] if caller else []
    if caller:
        shutil.chown(scratch, caller)
    install = ["cargo", "install", "--locked", "--git", CHECKOUT.as_uri(), "forkyard"]
    target = scratch / "target"
    folders = ["--root", scratch, "--target-dir", target]
    subprocess.run([*as_caller, *install, *folders], cwd=scratch, check=True)
    shutil.rmtree(target)

    with Region(scratch / "bin" / "forkyard", scratch / "region"):
        parent = create()
        shell(parent, "echo inherited >note")
        for placement in ("same-host", "other-host"):
            assert shell(fork(parent, placement), "cat note") == "inherited"
