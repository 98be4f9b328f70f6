"""No acknowledged write is lost, and every restore has the right checksums.

A sandbox's ledger has one writer, which therefore knows every state that it can be in. It may go
back only by a rollback that was asked for, or by a move that the API reports.
"""

import itertools
import secrets
import time
import zlib
from dataclasses import dataclass, field

from findings import clock
from load import ledger
from load.catalog import Catalog
from load.tracker import TrackedSandbox
from region import wait_for

# The API rounds its times to milliseconds.
ROUNDING_SECONDS = 0.002

_serials = itertools.count(1)


@dataclass(frozen=True)
class State:
    """A ledger's last record, and the record in each of its slots."""

    last: str = ledger.FIRST
    slots: tuple[str, ...] = field(default=(ledger.FIRST,) * ledger.SLOTS, compare=False)

    def then(self) -> "State":
        record = f"{next(_serials):08x}{secrets.token_hex(4)}"
        at = ledger.slot_of(record)
        return State(record, (*self.slots[:at], record, *self.slots[at + 1 :]))

    def checksum(self) -> int:
        return zlib.crc32(b"".join(map(ledger.contents, self.slots)))


States = frozenset[State]


class Expectation:
    """The states that one sandbox's ledger may be in."""

    def __init__(
        self, catalog: Catalog, sandbox: TrackedSandbox, states: States, origin: str
    ) -> None:
        self.catalog = catalog
        self.findings = catalog.api.findings
        self.sandbox = sandbox
        self.states = states
        # How the sandbox was last restored. It is cleared once that restore has been checked.
        self.origin: str | None = origin
        # Writes and rollbacks that were not answered, and may take effect at any time.
        self.open_writes: dict[State, State] = {}
        self.open_rollbacks: list[States] = []
        # The states that a move could go back to, and when each was known to have been left.
        self.left: dict[State, float] = {}

    def write(self) -> bool:
        """Tries to add a record, and checks the ledger's answer. Returns whether it was added."""
        old = next(iter(self.states))
        new = old.then()
        self.open_writes[new] = old
        headers = {"E2b-Sandbox-Id": self.sandbox.id, "E2b-Sandbox-Port": str(ledger.PORT)}
        answer = self.catalog.api.call("write", "POST", f"/{old.last}/{new.last}", None, headers)
        if not answer.ok:
            return False
        last, *checksums = answer.text.split()
        found = next((state for state in self._possible_states() if state.last == last), None)
        if found is None:
            self._wrong(f"holds {last}, which was undone or was never written to it")
            return False
        if list(map(int, checksums)) != [found.checksum()] * 2:
            self._wrong(f"has memory and disk {checksums} at {last}, not {found.checksum()}")
        self._explain({found, self.open_writes.get(found, found)}, last)
        self.open_writes.pop(found, None)
        self.open_writes.pop(new, None)
        self.left |= dict.fromkeys(self.states, answer.returned)
        self.states = frozenset([found])
        self.sandbox.worked_at = answer.called
        if self.origin:
            self.findings.count("checked restores", self.origin)
            self.origin = None
        return True

    def captured(self) -> States:
        """The states that a fork or a snapshot may have, if it was asked for since the last
        write.
        """
        states = self.states.union(*self.open_rollbacks)
        is_unknown = self.sandbox.autosave and not self.catalog.get(self.sandbox.id).ok
        if is_unknown or self._restore_times():
            states = states.union(self.left)
        return states.union(new for new, old in self.open_writes.items() if old in states)

    def paused(self) -> None:
        """Notes a pause. The state is durable now, so no move may go back further."""
        self.states = self.captured()
        self.origin = "resume"
        self.left.clear()

    def rolled_back(self, states: States) -> None:
        self.states = states
        self.origin = "rollback"
        self.left.clear()

    def undone(self, states: States) -> None:
        """Notes an undo. A checkpoint is not in the store, so a move may still go back to any
        earlier save.
        """
        self.left |= dict.fromkeys(self.states, time.time())
        self.states = states
        self.origin = "checkpoint"

    def _possible_states(self) -> States:
        return self.states.union(self.open_writes, self.left, *self.open_rollbacks)

    def _restore_times(self) -> list[float]:
        """The times that moves have gone back to. One from before the last answer cannot count:
        that answer would then have come from a run that had been replaced."""
        since = self.sandbox.worked_at - ROUNDING_SECONDS
        return [m.restored_to for m in self.sandbox.moves if m.restored_to and m.at >= since]

    def _explain(self, candidates: set[State], last: str) -> None:
        if candidates & self.states:
            return
        for target in self.open_rollbacks:
            if candidates & target:
                self.open_rollbacks.remove(target)
                return
        sandbox = self.sandbox
        wait_for("control", lambda: self.catalog.get(sandbox.id).ok or sandbox.ended)
        left_at = max(self.left.get(state, 0) for state in candidates)
        if any(left_at >= back_to - ROUNDING_SECONDS for back_to in self._restore_times()):
            self.origin = "save"
        elif not (sandbox.ended and sandbox.autosave):
            expected = sorted(state.last for state in self.states)
            self._wrong(
                f"has lost writes: it answered {expected} at {clock(sandbox.worked_at)}, and at "
                f"{clock(time.time())} holds {last}, which it left at {clock(left_at)}; "
                f"its moves are {sorted(sandbox.moves, key=lambda move: move.at)}"
            )

    def _wrong(self, text: str) -> None:
        self.findings.violation(f"sandbox {self.sandbox.id} {text}")
