"""Blank Debian hosts with systemd and SSH: namespaces on this kernel, each with a disk of its own.

Use them inside `hosts.private_network`, which is all that they reach.
"""

import os
import secrets
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from hosts import ip
from paths import SUPPORT
from region import template_cache, wait_for

CGROUPS = Path("/sys/fs/cgroup")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"


def cgroup_homes():
    """Where to make a machine's cgroup in each hierarchy, by its name under /sys/fs/cgroup."""
    if (CGROUPS / "cgroup.controllers").exists():
        (CGROUPS / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        return {".": CGROUPS}
    homes = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for name in (controllers.removeprefix("name=") or "unified").split(","):
            # A new cpuset takes no process, and systemd makes none.
            if name != "cpuset" and (CGROUPS / name).exists():
                homes[name] = (CGROUPS / name).resolve() / own.lstrip("/")
    return homes


def remove_cgroup(cgroup):
    def is_gone():
        try:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)
        except OSError:
            return False
        return True

    wait_for(f"{cgroup} to empty", is_gone)


class Machine(ExitStack):
    def __init__(self, folder, address):
        super().__init__()
        self.folder = folder / address
        self.address = address

    def boot(self):
        name = f"machine-{secrets.token_hex(3)}"
        cgroups = {hierarchy: home / name for hierarchy, home in cgroup_homes().items()}
        for cgroup in set(cgroups.values()):
            cgroup.mkdir()
            self.callback(remove_cgroup, cgroup)

        def join():
            for cgroup in cgroups.values():
                (cgroup / "cgroup.procs").write_text("0")

        kinds = ["--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup"]
        script = [SUPPORT / "machine.sh", os.environ["FORKYARD_TEST_BLANK_HOST"]]
        script += [self.folder, template_cache(), *(f"{it}={at}" for it, at in cgroups.items())]
        command = ["setpriv", "--pdeathsig=KILL", "unshare", *kinds, "--kill-child", "sh", *script]
        unshare = subprocess.Popen(command, preexec_fn=join, stdout=subprocess.PIPE)
        self.enter_context(unshare)
        self.callback(unshare.kill)
        assert unshare.stdout.readline() == b"booting\n"
        self.pid = int(Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text())
        self.callback(os.kill, self.pid, signal.SIGKILL)

        ip(f"link add {name} type veth peer name eth0 netns {self.pid}")
        ip(f"link set {name} master lan up")
        ip(f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up", self)

    def wait_for_boot(self):
        is_up = "systemctl is-active multi-user.target ssh | uniq"
        wait_for(f"{self.address} to boot", lambda: self.run(is_up, check=False) == "active")

    def enter(self, *command):
        """The command line that runs `command` on this machine, as root."""
        return ["nsenter", f"--target={self.pid}", "--all", "env", "-i", f"PATH={PATH}", *command]

    def run(self, script, check=True):
        done = subprocess.run(self.enter("sh", "-ec", script), capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout.strip()

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root", inside.lstrip("/"))
