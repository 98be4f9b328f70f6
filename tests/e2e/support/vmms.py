"""A VMM to test, and what the kernel says of one that is running."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Runs a command where /dev/kvm does not work, whether or not it does on this machine.
HIDE_KVM = '[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; exec "$@"'
WITHOUT_KVM = ["unshare", "--mount", "sh", "-ec", HIDE_KVM, "sh"]


@dataclass(frozen=True)
class Vmm:
    accelerator: str
    path: str
    name: str
    version: str

    @classmethod
    def parse(cls, text):
        accelerator, path = text.split(":", 1)
        said = subprocess.run(
            [path, "--version"], check=True, capture_output=True, text=True
        ).stdout
        return cls(accelerator, path, said.split()[0].lower(), re.search(r"\d+\.\d+", said)[0])

    def __str__(self):
        return f"{self.name}-{self.version}-{self.accelerator}"

    def options(self):
        return [f"--accelerator={self.accelerator}", f"--{self.name}={self.path}"]


def status(folder: Path) -> dict[str, list[str]]:
    """The fields of a process's or a thread's `status`, given its folder in /proc."""
    lines = (line.partition(":") for line in (folder / "status").read_text().splitlines())
    return {key: value.split() for key, _, value in lines}


def cgroups(pid: int) -> list[Path]:
    """The cgroups of a process that belong to a jail."""
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    found = (Path("/sys/fs/cgroup", controllers, path[1:]) for _, controllers, path in lines)
    return [folder for folder in found if folder.parent.name.startswith("forkyard-")]


def limit(pid: int, *names: str) -> int:
    """A jail's limit, from whichever of the named files the host's version of cgroups has."""
    [file] = (it / name for it in cgroups(pid) for name in names if (it / name).exists())
    return int(file.read_text().split()[0])


def within_reach(pid: int, flags: int) -> set[str]:
    """The files that a process's user can open in its root, but for the system's libraries."""
    root = Path(f"/proc/{pid}/root")
    [user, *_] = map(int, status(root.parent)["Uid"])
    # The pager's folder cannot be listed.
    paths = [f"files/{name}" for name in ("disk", "memory", "discards", "lifeline")]
    paths += [f"files/../{n}/disk" for n in range(64)]
    for folder, folders, files in os.walk(root):
        folders[:] = {*folders} - {"lib", "lib64", "share"}
        paths += [os.path.relpath(Path(folder, name), root) for name in files]
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.chroot(root)
            os.chdir("/")
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)
            for path in paths:
                try:
                    os.close(os.open(path, flags))
                except OSError:
                    continue
                os.write(writer, path.encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as opened:
        found = set(opened.read().split())
    os.waitpid(child, 0)
    return found
