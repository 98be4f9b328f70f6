"""Runs the VMMs' conformance tests in an outer guest, whose emulated processor has AMD's SVM.

That guest has no network device. It reads the host's files through 9p, and keeps its template
cache on a disk of its own, so that a later run finds the templates made.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from region import Region, template_cache

XTASK = Path(__file__).resolve().parents[1]
TESTS = XTASK.parents[1] / "tests/e2e/test_conformance.py"
TO_MOUNT = ["virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "overlay", "crc32c_generic", "ext4"]
VERDICT = b"The tests ended with status "

# With two processors, QEMU 10.0 now and then loses an interrupt, or delivers a guest's to its host.
MACHINE = """
-nodefaults -no-user-config -display none -no-reboot -serial stdio
-M q35 -accel tcg -cpu EPYC,+svm,+npt -smp 1 -m 8G
-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
"""

JOB = """
export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 PYTHONDONTWRITEBYTECODE=1
export FORKYARD_BINARY={binary} TMPDIR=/run/tests
mkdir -p /lib/modules $TMPDIR
mount -t tmpfs tests $TMPDIR
ln -s /proc/self/fd /dev/fd
ln -sfn {modules} /lib/modules/
modprobe --all kvm_amd fuse tun nft_tproxy
echo "The outer guest runs Linux $(uname -r)."
{pytest} 2>&1 </dev/null | cat
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_initrd(kernel: Path, version: str, job: str, folder: Path) -> Path:
    root = folder / "root"
    for name in ("bin", "dev", "modules"):
        (root / name).mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin")
    shutil.copy(XTASK / "outer-init.sh", root / "init")
    (root / "init").chmod(0o755)
    (root / "job").write_text(job)
    options = ["--dirname", str(kernel), "--set-version", version, "--show-depends", "--all"]
    steps = map(str.split, output("modprobe", *options, *TO_MOUNT).splitlines())
    for number, module in enumerate(dict.fromkeys(s[1] for s in steps if s[0] == "insmod")):
        shutil.copy(module, root / "modules" / f"{number:02}-{Path(module).name}")
    archive = "find . | cpio --quiet --create --format=newc >../initrd"
    subprocess.run(archive, shell=True, cwd=root, check=True)
    return folder / "initrd"


def make_cache_disk(binary: Path, state: Path, folder: Path) -> Path:
    """The outer guest could not fetch packages, so the host builds the root disk of `base`."""
    with Region(binary, folder / "region", ["--workers=1", "--accelerator=tcg"]):
        system = max(template_cache().glob("base-*/systems/*"), key=os.path.getmtime)
    disk = state / f"cache-{system.name}.ext4"
    if not disk.exists():
        shutil.rmtree(state, ignore_errors=True)
        state.mkdir()
        place = folder / "cache" / system.parent.relative_to(template_cache())
        place.mkdir(parents=True)
        output("cp", "--archive", "--sparse=always", system, place)
        output("mkfs.ext4", "-q", "-d", folder / "cache", state / "partial", "16G")
        (state / "partial").rename(disk)
    return disk


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("binary", "qemu", "kernel", "state"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    given, for_pytest = parser.parse_known_args()
    [modules] = (given.kernel / "lib/modules").iterdir()
    tests = [sys.executable, "-m", "pytest", "--color=no", str(TESTS), *for_pytest]
    job = JOB.format(
        binary=shlex.quote(str(given.binary)),
        modules=shlex.quote(str(modules)),
        pytest=f'{{ {shlex.join(tests)}; s=$?; sync; echo "{VERDICT.decode()}$s"; }}',
    )
    with tempfile.TemporaryDirectory(prefix="forkyard-outer-") as name:
        disk = make_cache_disk(given.binary, given.state, Path(name))
        machine = MACHINE.split()
        machine += ["-drive", f"file={str(disk).replace(',', ',,')},format=raw,if=virtio"]
        machine += ["-kernel", given.kernel / "boot" / f"vmlinuz-{modules.name}"]
        machine += ["-initrd", str(make_initrd(given.kernel, modules.name, job, Path(name)))]
        # When the job ends, so does the first process: the kernel panics, and QEMU exits.
        machine += [
            "-append",
            "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable",
        ]
        command = ["setpriv", "--pdeathsig=KILL", given.qemu, *machine]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as outer:
            for line in outer.stdout or ():
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
                if line.startswith(VERDICT):
                    outer.kill()
                    return int(line.removeprefix(VERDICT))
    print("The outer guest ended before the tests did.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
