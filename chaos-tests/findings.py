"""What a run has counted, and what it has found wrong. Every thread writes here."""

import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path


def clock(at: float) -> str:
    """Formats a time as the nodes' logs do."""
    return datetime.fromtimestamp(at, UTC).strftime("%H:%M:%S.%f")[:-3]


class Findings:
    def __init__(self, log: Path) -> None:
        self.violations: list[str] = []
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.write_gaps: list[float] = []
        self._log = log.open("a", buffering=1)
        self._lock = threading.Lock()

    def note(self, text: str, aloud: bool = False) -> None:
        line = f"{clock(time.time())} {text}"
        with self._lock:
            self._log.write(line + "\n")
            if aloud:
                print(line, flush=True)

    def count(self, group: str, name: str) -> None:
        with self._lock:
            self.counts[group][name] += 1

    def violation(self, text: str) -> None:
        if text not in self.violations:
            self.violations.append(text)
            self.note(f"VIOLATION: {text}", aloud=True)

    def spawn(self, work: Callable[[], object]) -> threading.Thread:
        """Starts a thread that fails the run if it raises."""

        def guarded() -> None:
            try:
                work()
            except Exception:
                self.violation(f"the harness could not go on: {traceback.format_exc()}")

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def repeat(
        self, work: Callable[[], object], seconds: float, until: threading.Event
    ) -> threading.Thread:
        def loop() -> None:
            while not until.wait(seconds):
                work()

        return self.spawn(loop)
