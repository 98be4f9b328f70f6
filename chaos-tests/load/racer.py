"""Clients that race each other on one sandbox and one snapshot name at a time."""

import random
import time

from load.catalog import Catalog
from load.janitor import Janitor
from load.owner import Writer
from load.sightings import Sighting

# Short histories keep the search for an order short, however many outcomes are unknown.
SANDBOX_SECONDS = 15
NAME_SECONDS = 15


class Arena:
    """What the racers share. They all create the sandbox, under one idempotency key."""

    def __init__(self, seed: str, owners: list[Writer]) -> None:
        self.seed, self.owners = seed, owners
        self.round = 0
        self.sandboxes: dict[int, tuple[Sighting, float]] = {}


class Racer:
    def __init__(
        self, catalog: Catalog, janitor: Janitor, arena: Arena, rng: random.Random
    ) -> None:
        self.catalog, self.janitor, self.arena, self.rng = catalog, janitor, arena, rng

    def step(self) -> None:
        catalog, arena, number = self.catalog, self.arena, self.arena.round
        key = f"race-{number}"
        if number not in arena.sandboxes:
            if born := catalog.create("base", key=key):
                arena.sandboxes.setdefault(number, (born, time.time()))
            elif key in catalog.unclaimed:
                arena.round = max(arena.round, number + 1)
            return
        sandbox, born_at = arena.sandboxes[number]
        if sandbox.ended:
            arena.round = max(arena.round, number + 1)
        elif time.time() > born_at + SANDBOX_SECONDS:
            catalog.kill(sandbox.id)
        else:
            self.race(sandbox.id)

    def race(self, sandbox: str) -> None:
        catalog = self.catalog
        name = self.janitor.name_in_use = f"name-{int(time.time() / NAME_SECONDS)}"
        weights = {
            lambda: catalog.get(sandbox): 8,
            lambda: catalog.set_timeout(sandbox): 5,
            lambda: catalog.pause(sandbox): 0.7,
            lambda: catalog.resume(sandbox): 2,
            lambda: catalog.rollback(sandbox, self.arena.seed): 0.3,
            lambda: catalog.snapshot(sandbox, name): 1,
            lambda: catalog.look_up(name): 4,
            lambda: catalog.delete_snapshot(name, by_name=True): 1,
            self.interrupt: 0.2,
        }
        self.rng.choices(list(weights), list(weights.values()))[0]()

    def interrupt(self) -> None:
        """Pauses a sandbox while its owner writes to it. The owner resumes it."""
        if theirs := [it for owner in self.arena.owners for it in owner.sandboxes]:
            self.catalog.pause(self.rng.choice(theirs).sandbox.id)
