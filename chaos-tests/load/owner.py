"""A client that keeps state in sandboxes of its own, and checks it after everything it does."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from invariants.writes import Expectation, State, States
from load.catalog import Catalog
from load.cleaner import Cleaner

MAX_SANDBOXES = 2
MAX_SNAPSHOTS = 3
FAILOVER = {"everySeconds": 5, "failover": True}
POLICIES = [None, None, {"everySeconds": 5, "failover": False}, FAILOVER]


class Writer:
    """A client that only writes, to one sandbox with failover, so that a fault always finds one."""

    def __init__(self, catalog: Catalog, cleaner: Cleaner, seed: str, rng: random.Random) -> None:
        self.catalog = catalog
        self.cleaner = cleaner
        self.rng = rng
        self.seed: tuple[str, States] = (seed, frozenset([State()]))
        self.sandboxes: list[Expectation] = []
        self.snapshots: list[tuple[str, States]] = []

    def step(self) -> None:
        self.sandboxes = [it for it in self.sandboxes if not it.sandbox.ended]
        if not self.sandboxes:
            self.create()
        elif self.write(it := self.rng.choice(self.sandboxes)):
            self.act(it)

    def act(self, it: Expectation) -> None:
        pass

    def create(self) -> None:
        self.create_from(self.seed, FAILOVER)

    def create_from(
        self, source: tuple[str, States], autosave: dict[str, Any] | None
    ) -> Expectation | None:
        if not (created := self.catalog.create(source[0], autosave)):
            return None
        self.sandboxes.append(Expectation(self.catalog, created, source[1], "snapshot"))
        return self.sandboxes[-1]

    def write(self, it: Expectation) -> bool:
        if it.write():
            return True
        if self.catalog.get(it.sandbox.id).ok and it.sandbox.paused:
            self.catalog.resume(it.sandbox.id, self.rng.choice(["auto", "other-host"]))
        return False


class Owner(Writer):
    def __init__(self, catalog: Catalog, cleaner: Cleaner, seed: str, rng: random.Random) -> None:
        super().__init__(catalog, cleaner, seed, rng)
        self.next_actions: list[Callable[[Expectation], object]] = []

    def act(self, it: Expectation) -> None:
        if not self.next_actions:
            self.next_actions = [
                self.pause,
                self.snapshot,
                self.snapshot,
                self.rollback,
                self.renew,
            ]
            self.next_actions += [
                partial(self.fork, where) for where in ["same-host", "other-host"]
            ]
            self.next_actions += [self.undo, lambda _: self.create()]
            self.rng.shuffle(self.next_actions)
        self.next_actions.pop()(it)
        # Only a sandbox that has answered is killed, so that no restore goes unchecked.
        checked = [it for it in self.sandboxes if not it.origin]
        if len(self.sandboxes) > MAX_SANDBOXES and checked:
            self.sandboxes.remove(surplus := self.rng.choice(checked))
            self.cleaner.kill(surplus.sandbox.id)

    def create(self) -> None:
        self.create_from(self.rng.choice(self.snapshots or [self.seed]), self.rng.choice(POLICIES))

    def fork(self, placement: str, it: Expectation) -> None:
        if child := self.catalog.fork(it.sandbox, placement):
            self.sandboxes.append(Expectation(self.catalog, child, it.captured(), "fork"))

    def pause(self, it: Expectation) -> None:
        if self.catalog.pause(it.sandbox.id).ok:
            it.paused()

    def snapshot(self, it: Expectation) -> None:
        if snapshot := self.catalog.snapshot(it.sandbox.id):
            self.cleaner.exempt.add(snapshot)
            self.snapshots.append((snapshot, it.captured()))
        # A random snapshot is deleted, so that those that stay share layers with older and newer
        # ones that go.
        if len(self.snapshots) > MAX_SNAPSHOTS:
            snapshot, _ = self.snapshots.pop(self.rng.randrange(MAX_SNAPSHOTS))
            self.catalog.delete_snapshot(snapshot)
            self.cleaner.exempt.remove(snapshot)

    def rollback(self, it: Expectation) -> None:
        snapshot, states = self.rng.choice(self.snapshots or [self.seed])
        answer = self.catalog.rollback(it.sandbox.id, snapshot)
        if answer.ok:
            it.rolled_back(states)
        elif answer.open:
            it.open_rollbacks.append(states)

    def undo(self, it: Expectation) -> None:
        if not (checkpoint := self.catalog.checkpoint(it.sandbox)):
            return
        states = it.captured()
        it.write()
        answer = self.catalog.rollback(it.sandbox.id, checkpoint)
        if answer.ok:
            it.undone(states)
        elif answer.open:
            it.open_rollbacks.append(states)

    def renew(self, it: Expectation) -> None:
        self.catalog.set_timeout(it.sandbox.id)
