"""Clients that race each other on one sandbox and one snapshot name at a time."""

import random
import time

from load.catalog import Catalog
from load.cleaner import Cleaner
from load.owner import Writer
from load.tracker import TrackedSandbox

# Short histories keep the search for an order short, however many outcomes are unknown.
SANDBOX_SECONDS = 15
NAME_SECONDS = 15


class RaceState:
    """What the racers share. They all create the sandbox, under one idempotency key."""

    def __init__(self, seed: str, owners: list[Writer]) -> None:
        self.seed = seed
        self.owners = owners
        self.round = 0
        self.sandboxes: dict[int, tuple[TrackedSandbox, float]] = {}


class Racer:
    def __init__(
        self, catalog: Catalog, cleaner: Cleaner, shared: RaceState, rng: random.Random
    ) -> None:
        self.catalog = catalog
        self.cleaner = cleaner
        self.shared = shared
        self.rng = rng

    def step(self) -> None:
        catalog = self.catalog
        shared = self.shared
        number = self.shared.round
        key = f"race-{number}"
        if number not in shared.sandboxes:
            if created := catalog.create("base", key=key):
                shared.sandboxes.setdefault(number, (created, time.time()))
            elif key in catalog.unacknowledged:
                shared.round = max(shared.round, number + 1)
            return
        sandbox, created_at = shared.sandboxes[number]
        if sandbox.ended:
            shared.round = max(shared.round, number + 1)
        elif time.time() > created_at + SANDBOX_SECONDS:
            catalog.kill(sandbox.id)
        else:
            self.race(sandbox.id)

    def race(self, sandbox: str) -> None:
        catalog = self.catalog
        name = self.cleaner.name_in_use = f"name-{int(time.time() / NAME_SECONDS)}"
        weights = {
            lambda: catalog.get(sandbox): 8,
            lambda: catalog.set_timeout(sandbox): 5,
            lambda: catalog.pause(sandbox): 0.7,
            lambda: catalog.resume(sandbox): 2,
            lambda: catalog.rollback(sandbox, self.shared.seed): 0.3,
            lambda: catalog.snapshot(sandbox, name): 1,
            lambda: catalog.look_up(name): 4,
            lambda: catalog.delete_snapshot(name, by_name=True): 1,
            self.interrupt: 0.2,
        }
        self.rng.choices(list(weights), list(weights.values()))[0]()

    def interrupt(self) -> None:
        """Pauses a sandbox while its owner writes to it. The owner resumes it."""
        if theirs := [it for owner in self.shared.owners for it in owner.sandboxes]:
            self.catalog.pause(self.rng.choice(theirs).sandbox.id)
