"""A control node whose power is cut loses no write that it acknowledged.

The node runs alone in a QEMU guest, with its folder on ext4. Killing QEMU loses whatever the guest
had not sent to its disk. The writes keep and delete snapshots of a paused sandbox, which takes no
worker.
"""

import os
import random
import re
import shutil
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from garage import free_ports
from paths import CHECKOUT
from region import Region, wait_for
from sandboxes import create

INIT = CHECKOUT / "chaos-tests/power_cut/init.c"
CUTS = 8
WRITERS = 4
# Compaction waits for as many entries as the catalog has rows, so few are kept.
KEPT_A_WRITER = 5
KEY = "e2b_" + "0" * 40
CONTROL = """
id = 1
dir = "/disk/control"
node_certificate = "/control-1.pem"
listen = "10.0.2.15:7701"
metrics_listen = "127.0.0.1:7709"
peers = [{ id = 1, address = "10.0.2.15:7701" }]
compact_every = 20
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def process(log, *command):
    with log.open("wb") as output:
        command = ["setpriv", "--pdeathsig=KILL", *command]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as it:
            try:
                yield it
            finally:
                it.kill()


def cpio(root):
    archive = bytearray()
    entries = [(str(path.relative_to(root)), path) for path in sorted(root.rglob("*"))]
    for inode, (name, path) in enumerate([*entries, ("TRAILER!!!", root)]):
        mode = path.stat().st_mode
        data = path.read_bytes() if stat.S_ISREG(mode) else b""
        fields = [inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0]
        head = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (head.encode(), data):
            archive += part + bytes(-len(part) % 4)
    return archive


class Machine:
    """A guest whose only link to the host is one port, forwarded into it from loopback."""

    def __init__(self, binary, folder, control_folder, port):
        self.port, self.console = port, folder / "console.log"
        self.disk, self.initrd = folder / "disk.ext4", folder / "initrd"
        cache = Path(os.environ.get("FORKYARD_CACHE") or "/var/cache/forkyard")
        self.kernel = max(cache.glob("base-*/systems/*/kernel"), key=os.path.getmtime)

        root = folder / "root"
        for_containers = shutil.ignore_patterns("init-*")
        shutil.copytree(self.kernel.with_name("modules"), root / "modules", ignore=for_containers)
        for name in ("dev", "disk", "proc"):
            (root / name).mkdir()
        for library in re.findall(r"/\S+", run("ldd", binary)):
            copy = root / library.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
        run("strip", "-o", root / "forkyard", binary)
        run("cc", "-Wall", "-Werror", "-o", root / "init", INIT)
        for name in ("ca.pem", "control-1.pem"):
            shutil.copy(control_folder.with_name("certs") / name, root)
        (root / "control.toml").write_text(CONTROL)
        self.initrd.write_bytes(cpio(root))

        shutil.copytree(control_folder, folder / "disk/control")
        run("mkfs.ext4", "-q", "-d", folder / "disk", self.disk, "256M")

    @contextmanager
    def powered(self):
        """Runs the guest for the block, and then cuts its power with SIGKILL."""
        mhz = re.search(r"cpu MHz\s*: (\d+)", Path("/proc/cpuinfo").read_text())[1]
        kernel = "console=ttyS0 quiet reboot=t panic=-1 pci=off mitigations=off no_timer_check"
        options = f"""
            -nodefaults -no-user-config -display none -no-reboot -bios qboot.rom -serial stdio
            -M microvm,acpi=on,rtc=on -accel tcg -cpu qemu64,+arat,-cx16 -m 1024
            -kernel {self.kernel} -initrd {self.initrd} -global virtio-mmio.force-legacy=false
            -drive file={self.disk},format=raw,if=none,id=disk -device virtio-blk-device,drive=disk
            -netdev user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{self.port}-:7701
            -device virtio-net-device,netdev=net
        """.split()
        options += ["-append", f"{kernel} tsc_early_khz={mhz}000 tsc=reliable"]
        with process(self.console, "qemu-system-x86_64", *options) as self.qemu:
            yield

    def wait_until_it_says(self, words):
        def said():
            console = self.console.read_text(errors="replace")
            assert self.qemu.poll() is None, f"the control node has stopped:\n{console[:4000]}"
            return words in console

        wait_for(f"the guest to say {words!r}", said, 300)

    def files(self):
        run("e2fsck", "-E", "journal_only", "-y", self.disk)
        return run("debugfs", "-R", "ls /control", self.disk).split()


class Ledger:
    """Writes, and remembers what was acknowledged. A write with no answer may go either way."""

    def __init__(self, http, sandbox_id):
        self.http, self.sandbox_id = http, sandbox_id
        self.kept = [[] for _ in range(WRITERS)]
        self.deleted = set()
        self.acknowledged = []

    def write_until(self, stop, kept):
        while not stop.is_set():
            if len(kept) > KEPT_A_WRITER:
                snapshot = kept.pop(0)
                if self.http.delete(f"/templates/{snapshot}").status_code == 204:
                    self.deleted.add(snapshot)
                    self.acknowledged.append(snapshot)
                continue
            answer = self.http.post(f"/sandboxes/{self.sandbox_id}/snapshots", json={})
            if answer.status_code == 201:
                kept.append(answer.json()["snapshotID"])
                self.acknowledged.append(kept[-1])

    def check(self):
        def listing():
            answer = self.http.get("/snapshots")
            return answer.is_success and answer

        answer = wait_for("the gateway to reach the control node", listing)
        assert "X-Next-Token" not in answer.headers
        found = {snapshot["snapshotID"] for snapshot in answer.json()}
        lost = {snapshot for kept in self.kept for snapshot in kept} - found
        back = self.deleted & found
        assert (len(lost), len(back)) == (0, 0), (
            f"acknowledged writes were lost: {len(lost)} snapshots are missing, and {len(back)} "
            f"deleted ones are back, after {len(self.acknowledged)} writes"
        )


def test_no_acknowledged_write_is_lost_when_the_power_is_cut(binary, scratch):
    with Region(binary, scratch / "region", ["--workers=1", "--accelerator=tcg"]):
        sandbox = create()
        sandbox.pause()
    assert not (scratch / "region/control-1/raft.snapshot").exists()
    control_port, api_port, metrics_port = free_ports(3)
    machine = Machine(binary, scratch, scratch / "region/control-1", control_port)
    gateway = scratch / "gateway.toml"
    gateway.write_text(f"""
        listen = "127.0.0.1:{api_port}"
        metrics_listen = "127.0.0.1:{metrics_port}"
        controls = ["127.0.0.1:{control_port}"]
        node_certificate = "region/certs/gateway-1.pem"
        api_keys = ["{KEY}"]
        token_secret = "{"0" * 64}"
    """)
    url, headers = f"http://127.0.0.1:{api_port}", {"X-API-KEY": KEY}
    stop, writers = threading.Event(), []

    with ExitStack() as stack:
        stack.enter_context(
            process(scratch / "gateway.log", binary, "gateway", "--config", gateway)
        )
        http = httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120)
        ledger = Ledger(stack.enter_context(http), sandbox.sandbox_id)
        pool = stack.enter_context(ThreadPoolExecutor(WRITERS))
        stack.callback(stop.set)

        def recover():
            machine.wait_until_it_says("leading")
            for writer in writers:
                writer.result()
            ledger.check()

        for cut in range(CUTS):
            with machine.powered():
                recover()
                stop.clear()
                writers = [pool.submit(ledger.write_until, stop, kept) for kept in ledger.kept]
                goal = len(ledger.acknowledged) + random.randrange(20, 200)
                wait_for("writes", lambda goal=goal: len(ledger.acknowledged) >= goal, 300)
                time.sleep(random.uniform(0, 0.5))
            stop.set()
            print(f"cut {cut + 1}, after {len(ledger.acknowledged)} acknowledged writes")
            if cut % 3 == 1:
                # The power is cut again, while the file system and the node are recovering.
                with machine.powered():
                    machine.wait_until_it_says("mounting the disk")
                    time.sleep(random.uniform(0, 1.5))
        with machine.powered():
            recover()
    assert "raft.snapshot" in machine.files()
