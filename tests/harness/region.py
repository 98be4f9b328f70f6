"""Runs `forkyard dev`, and reads what its nodes and the kernel say of it."""

import json
import os
import re
import select
import shutil
import signal
import subprocess
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import httpx

MIB = 1 << 20
# The first start on a machine builds the template.
START_SECONDS = 1200
STOP_SECONDS = 90

T = TypeVar("T")


def template_cache() -> Path:
    return Path(os.environ.get("FORKYARD_CACHE") or "/var/cache/forkyard")


def wait_for(what: str, probe: Callable[[], T | None], seconds: float = 120) -> T:
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    state: str
    parent: int
    session: int

    @classmethod
    def of(cls, pid: int) -> Self:
        head, _, tail = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")
        state, parent, _, session = tail.split()[:4]
        return cls(pid, head.partition("(")[2], state, int(parent), int(session))

    def is_vmm(self) -> bool:
        return self.name.startswith(("qemu", "firecracker"))

    def is_jailed_by(self, worker: str) -> bool:
        """Whether this VMM is `worker`'s. Each jail mounts something from its worker's folder."""
        with suppress(OSError):
            return f"/{worker}/scratch/" in Path(f"/proc/{self.pid}/mountinfo").read_text()
        return False

    def own_bytes(self) -> int:
        """The size of the process's anonymous memory and its page tables."""
        return self.memory("Pss_Anon") + self.memory("VmPTE")

    def guest_bytes(self) -> int:
        """The part of a VMM's anonymous memory that is its guest's, and so under a userfaultfd."""
        smaps = Path(f"/proc/{self.pid}/smaps").read_text()
        mappings = re.findall(r"(?ms)^Anonymous: +(\d+) kB$.*?^VmFlags:(.*?)$", smaps)
        return sum(int(kib) for kib, flags in mappings if re.search(r" u[miw]\b", flags)) << 10

    def memory(self, field: str) -> int:
        """A field of /proc's `status` or `smaps_rollup`, such as RssAnon or Pss_Shmem, in bytes."""
        file = "smaps_rollup" if field.startswith(("Pss", "Shared")) else "status"
        lines = Path(f"/proc/{self.pid}/{file}").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) << 10


def processes() -> list[Process]:
    found = []
    for file in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            found.append(Process.of(int(file.name)))
    return found


def stop(pid: int) -> None:
    """Sends SIGSTOP, and waits until every thread has stopped. They run on until one of them has
    been scheduled to take the signal.
    """

    def has_stopped() -> bool:
        with suppress(FileNotFoundError, ProcessLookupError):
            threads = [Process.of(int(it.name)) for it in Path(f"/proc/{pid}/task").iterdir()]
            return not any(thread.state in "RS" for thread in threads)
        return False

    os.kill(pid, signal.SIGSTOP)
    wait_for("it to stop", has_stopped)


def as_toml(config: dict[str, object]) -> str:
    inline = json.JSONEncoder(separators=(", ", " = ")).encode
    return "".join(f"{key} = {inline(value)}\n" for key, value in config.items())


def inherit_sealing_keys(old_certs: Path, new_folder: Path) -> None:
    """Lets the region that will start in `new_folder` restore an earlier region's backups.

    `old_certs` is the earlier region's folder of certificates and keys.
    """
    (new_folder / "certs").mkdir(parents=True)
    shutil.copy(old_certs / "sealing.keys", new_folder / "certs")


class Region:
    """An offline region. As a context, it is ready inside, and the SDK points at it."""

    def __init__(
        self,
        binary: Path,
        folder: Path,
        options: Sequence[str] = (),
        env: dict[str, str] | None = None,
        output: IO[bytes] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        self.binary = binary
        self.folder = folder
        # `dev` has a session of its own, which marks every process that it starts. Setpriv ends
        # `dev` when this process ends.
        command = ["setpriv", "--pdeathsig=TERM", str(binary), "dev", "--offline", "--port=0"]
        self.dev = subprocess.Popen(
            [*prefix, *command, f"--dir={folder}", *options],
            env=os.environ | (env or {}),
            cwd=folder.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        self.node_env = os.environ | (env or {})
        # The workers that were started again from here, each in a session of its own.
        self.restarted_workers: list[subprocess.Popen[bytes]] = []
        self.env: dict[str, str] = {}
        self.nodes: dict[str, dict[str, Any]] = {}
        self.http = httpx.Client(trust_env=False, timeout=300)

    def __enter__(self) -> Self:
        try:
            wait_for("the region to start", self._is_ready, START_SECONDS)
        except BaseException:
            self.stop()
            raise
        lines = (self.folder / "env").read_text().splitlines()
        self.env = dict(line.removeprefix("export ").split("=", 1) for line in lines)
        self.point_sdk_here()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _is_ready(self) -> bool:
        if self.dev.poll() is not None:
            raise RuntimeError(f"`forkyard dev` ended with status {self.dev.returncode}")
        try:
            self.nodes = json.loads((self.folder / "nodes.json").read_text())
        except FileNotFoundError:
            return False
        # A killed `dev` leaves its files, until this one removes them.
        ours = self.nodes["gateway-1"]["pid"] in {process.pid for process in self.processes()}
        return ours and (self.folder / "env").exists()

    def point_sdk_here(self) -> None:
        for name in list(os.environ):
            if name.startswith("E2B_"):
                del os.environ[name]
        os.environ.update(self.env, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.http.close()
        self.dev.send_signal(how)
        try:
            return self.dev.wait(STOP_SECONDS)
        finally:
            self.dev.kill()
            for restarted in self.restarted_workers:
                restarted.kill()
                restarted.wait()
            if self.restarted_workers:
                wait_for("the pagers and VMMs to end", lambda: not self.processes())

    def processes(self) -> list[Process]:
        """Every process that `dev` or a restarted worker started, even if its parent has gone."""
        sessions = {self.dev.pid, *(restarted.pid for restarted in self.restarted_workers)}
        return [process for process in processes() if process.session in sessions]

    def vmms(self, worker: str) -> list[Process]:
        """A worker's VMMs, spare and adopted ones included."""
        return [it for it in self.processes() if it.is_vmm() and it.is_jailed_by(worker)]

    def pager_of(self, worker: str) -> Process:
        for process in self.processes():
            with suppress(FileNotFoundError, ProcessLookupError):
                words = Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")
                if words[1:2] == ["pager"] and json.loads(words[2])["worker"] == worker:
                    return process
        raise LookupError(f"{worker} has no pager")

    @contextmanager
    def down(self, worker: str, **settings: object) -> Iterator[list[str]]:
        """Kills a worker, and afterwards starts it again with `settings` laid over its config.

        It yields the prefix that runs a command in the worker's network namespace.
        """
        pid = self.nodes[worker]["pid"]
        with open(f"/proc/{pid}/ns/net") as network, open(os.pidfd_open(pid)) as ended:
            os.kill(pid, signal.SIGKILL)
            select.select([ended], [], [])
            enter = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{network.fileno()}"]
            try:
                yield enter
            finally:
                self.nodes[worker]["pid"] = self.start_worker(worker, enter, **settings).pid
                wait_for(f"{worker} to answer", lambda: self._is_up(worker))

    def start_worker(
        self, worker: str, enter: list[str], **settings: object
    ) -> subprocess.Popen[bytes]:
        config = tomllib.loads((self.folder / f"{worker}.toml").read_text()) | settings
        file = self.folder / f"{worker}.{len(self.restarted_workers)}.toml"
        file.write_text(as_toml(config))
        command = ["setpriv", "--pdeathsig=KILL", str(self.binary), "worker", f"--config={file}"]
        with (self.folder / f"{worker}.log").open("ab") as log:
            restarted = subprocess.Popen(
                [*enter, *command],
                env=self.node_env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.restarted_workers.append(restarted)
        return restarted

    def _is_up(self, worker: str) -> bool:
        with suppress(httpx.TransportError):
            return "forkyard_worker_refusing" in self.samples(worker)
        return False

    def vmm_of(self, worker: str, sandbox_id: str) -> Process:
        log = (self.folder / f"{worker}.log").read_text()
        return Process.of(int(re.findall(rf"{sandbox_id}.*vmm_pid=(\d+)", log)[-1]))

    @contextmanager
    def stalled(self, node: str) -> Iterator[None]:
        stop(self.nodes[node]["pid"])
        try:
            yield
        finally:
            os.kill(self.nodes[node]["pid"], signal.SIGCONT)

    def api(self, method: str, path: str, **options: Any) -> httpx.Response:
        headers = {"X-API-KEY": self.env["E2B_API_KEY"]} | options.pop("headers", {})
        return self.http.request(method, self.env["E2B_API_URL"] + path, headers=headers, **options)

    def detail(self, sandbox_id: str) -> dict[str, Any]:
        return dict(self.api("GET", f"/sandboxes/{sandbox_id}").raise_for_status().json())

    def memory_of(self, sandbox_id: str) -> dict[str, Any]:
        path = f"/region/sandboxes/{sandbox_id}/memory"
        return dict(self.api("GET", path).raise_for_status().json())

    def worker_of(self, sandbox_id: str) -> str:
        return str(self.detail(sandbox_id)["workerID"])

    def delete_automatic_backups(self) -> None:
        """Call this before waiting for objects to be collected, since a backup would keep them."""
        for backup in self.api("GET", "/region/backups").raise_for_status().json():
            if backup["automatic"]:
                self.api("DELETE", f"/region/backups/{backup['backupID']}")

    def wait_until_durable(self, sandbox_id: str) -> None:
        wait_for("its snapshot to be durable", lambda: self.detail(sandbox_id)["durable"])

    def why_it_ends(self, sandbox_id: str) -> str:
        def reason() -> str | None:
            answer = self.api("GET", f"/sandboxes/{sandbox_id}")
            return answer.json()["message"] if answer.status_code == 404 else None

        return wait_for("the sandbox to end", reason)

    def fetched_bytes(self, worker: str) -> float:
        """The bytes that a worker has fetched from the store and from other workers."""
        names = ["forkyard_store_read_bytes_total", "forkyard_borrowed_bytes_total"]
        return sum(self.metric(worker, name, 'process="pager"') for name in names)

    def samples(self, node: str) -> dict[str, float]:
        """A node's metrics, keyed by name and labels as its page spells them."""
        page = self.http.get(self.nodes[node]["metrics"]).raise_for_status().text
        lines = (line for line in page.splitlines() if line and not line.startswith("#"))
        return {key: float(value) for key, value in (line.rsplit(" ", 1) for line in lines)}

    def metric(self, node: str, name: str, label: str = "") -> float:
        """The sum of a metric's series, or of those with `label`, such as `kind="disk"`."""
        samples = self.samples(node).items()
        return sum(n for key, n in samples if key.partition("{")[0] == name and label in key)
