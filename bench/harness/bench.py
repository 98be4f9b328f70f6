"""One run of the benchmarks: its programs, its scratch folder and its results."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from harness import host
from harness.bare import BareVm, Image
from harness.client import Client, Sandbox
from harness.results import Results
from limited_region import LimitedRegion
from region import Region, wait_for

SMALL_MIB = 16
LARGE_MIB = 1024
# The option that gives a guest room for LARGE_MIB.
LARGE_GUEST = "--base-memory-mib=1536"


class Bench:
    def __init__(self, programs: Path, scratch: Path, quick: bool) -> None:
        self.binary = programs / "forkyard"
        self.tools = programs / "forkyard-bench"
        self.probe = programs / "probe"
        self.scratch = scratch
        self.quick = quick
        self.accelerator: list[str] = []
        # The first region on a machine builds the guests' image, and so needs its package sources.
        with self.region() as client:
            page = " ".join(client.region.samples("worker-1"))
        [labels] = re.findall(r"forkyard_worker_info\{(.*?)\}", page)
        worker = dict(re.findall(r'(\w+)="(.*?)"', labels))
        self.results = Results(host.describe() | worker)
        # Every later region has what the first chose, so that their figures can be compared.
        self.accelerator = [f"--accelerator={worker['accelerator']}"]
        host.leave_network()
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    def take_turns(self, rounds: int, *samplers: Callable[[], None]) -> None:
        """Runs each sampler once a round. The first one rotates, so that no order is favoured."""
        for number in range(self.rounds(rounds)):
            first = number % len(samplers)
            for sampler in samplers[first:] + samplers[:first]:
                sampler()

    def rounds(self, usual: int) -> int:
        return max(1, usual // 8) if self.quick else usual

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield Path(folder)

    @contextmanager
    def region(
        self, *options: str, workers: int = 1, env: dict[str, str] | None = None
    ) -> Iterator[Client]:
        """Three control nodes, a gateway and the workers, with their default settings."""
        # Placement counts what guests reserve, of which they touch little.
        common = ["--controls=3", f"--workers={workers}", "--worker-memory-mib=65536"]
        common += self.accelerator
        with (
            self._logged_folder() as (folder, log),
            Region(self.binary, folder, [*common, *options], env, log) as region,
        ):
            yield Client(region)

    @contextmanager
    def measured_region(self, *options: str, env: dict[str, str]) -> Iterator[LimitedRegion]:
        """A region whose one worker has every default, and a cgroup that measures its memory."""
        common = ["--controls=3", *self.accelerator]
        with (
            self._logged_folder() as (folder, log),
            LimitedRegion(self.binary, folder, None, [*common, *options], env, log) as region,
        ):
            yield region

    @contextmanager
    def _logged_folder(self) -> Iterator[tuple[Path, BinaryIO]]:
        """A region's folder and its log. A failure prints the end of every node's log."""
        with self.folder() as folder, open(folder / "dev.log", "wb") as log:
            try:
                yield folder / "r", log
            except Exception:
                for file in sorted(folder.glob("**/*.log")):
                    print(*file.read_text().splitlines()[-10:], sep="\n")
                raise

    def parent(self, client: Client) -> Sandbox:
        sandbox = client.create()
        sandbox.start_probe(self.probe)
        return sandbox

    @contextmanager
    def image(self, client: Client, snapshot: str | None = None) -> Iterator[Image]:
        """Flattens a snapshot in a region's folder store: by default its only one, the template."""
        store = client.region.folder / "store"
        [manifest] = store.glob(f"*/manifests/{snapshot or '*'}")
        command = wait_for("a VMM", lambda: _vmm_command(client.region))
        with self.folder() as folder:
            cluster = manifest.parent.parent.name
            self.tool("flatten", store, cluster, manifest.name, folder)
            yield Image(folder, command)

    def tool(self, *arguments: object) -> str:
        command = [str(argument) for argument in (self.tools, *arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    def sample_floor(self, name: str, image: Image) -> None:
        with BareVm(image, mapped=True) as vm:
            host.wait_for_quiet()
            self.results.add_start(name, vm.load(), vm)

    def sample_create(self, name: str, client: Client) -> None:
        host.wait_for_quiet()
        sandbox = client.create()
        self.results.add_start(name, sandbox.start, sandbox)
        sandbox.kill()

    @contextmanager
    def sample_fork(
        self, name: str, parent: Sandbox, mib: int, placement: str = "same-host"
    ) -> Iterator[Sandbox]:
        """Dirties the parent and forks it. The child is checked and killed after the block."""
        contents = parent.fill(mib)
        paused_ms = parent.paused_ms()
        host.wait_for_quiet()
        child = parent.fork(placement)
        self.results.add_start(name, child.start, child)
        self.results.add(f"{name}: parent paused", "ms", parent.paused_ms() - paused_ms)
        yield child
        child.check(contents)
        child.kill()

    def fork_once(self, name: str, parent: Sandbox, mib: int) -> None:
        with self.sample_fork(name, parent, mib):
            pass


def _vmm_command(region: Region) -> list[str] | None:
    """A VMM's command line, which is empty while its process is still starting or is ending."""
    for vmm in region.vmms("worker-1"):
        with suppress(FileNotFoundError, ProcessLookupError):
            line = Path(f"/proc/{vmm.pid}/cmdline").read_text()
            if "memory-backend-file" in line:
                return line.split("\0")[:-1]
    return None
