"""What any client has been told about each sandbox."""

import threading
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


def seconds(rfc3339: str) -> float:
    return datetime.fromisoformat(rfc3339).timestamp()


@dataclass(frozen=True)
class Move:
    cause: str
    source: str
    at: float
    restored_to: float | None


@dataclass
class TrackedSandbox:
    """What is known of one sandbox. Its collections are replaced, never changed, so any thread may
    read them.
    """

    id: str
    token: str
    has_ledger: bool
    # The autosave policy that was asked for, or inherited.
    autosave: dict[str, Any] | None
    forked_from: "TrackedSandbox | None"
    # When the sandbox was last known to have a run that works.
    worked_at: float
    workers: frozenset[str]
    # Each epoch's worker.
    runs: dict[int, str] = field(default_factory=dict)
    moves: frozenset[Move] = frozenset()
    paused: bool = False
    ended: tuple[float, str] | None = None

    @property
    def failover(self) -> bool:
        return bool(self.autosave and self.autosave["failover"])

    def headers(self) -> dict[str, str]:
        """The headers of a request to the sandbox's agent."""
        return {"E2b-Sandbox-Id": self.id, "X-Access-Token": self.token}

    def worker(self) -> str | None:
        runs = self.runs
        return runs[max(runs)] if runs and not self.paused and not self.ended else None

    def lineage(self) -> list["TrackedSandbox"]:
        return [self, *(self.forked_from.lineage() if self.forked_from else [])]


class Tracker:
    def __init__(self) -> None:
        self._all: dict[str, TrackedSandbox] = {}
        self._lock = threading.Lock()

    def __getitem__(self, sandbox: str) -> TrackedSandbox:
        return self._all[sandbox]

    def all(self) -> list[TrackedSandbox]:
        with self._lock:
            return list(self._all.values())

    def live(self) -> list[TrackedSandbox]:
        return [tracked for tracked in self.all() if not tracked.ended]

    def add(self, tracked: TrackedSandbox) -> TrackedSandbox:
        with self._lock:
            return self._all.setdefault(tracked.id, tracked)

    def update(self, detail: dict[str, Any]) -> None:
        with self._lock:
            if not (it := self._all.get(detail["sandboxID"])):
                return
            if detail["epoch"] >= max(it.runs, default=0):
                it.paused = detail["state"] == "paused"
            it.runs = {detail["epoch"]: detail["workerID"]} | it.runs
            it.workers |= {detail["workerID"]}
            if move := detail.get("lastMove"):
                back_to = move["restoredTo"] and seconds(move["restoredTo"])
                it.moves |= {Move(move["cause"], move["from"], seconds(move["at"]), back_to)}

    def mark_ended(self, sandbox: str, reason: str) -> None:
        with self._lock:
            if (it := self._all.get(sandbox)) and not it.ended:
                it.ended = (time.time(), reason)
