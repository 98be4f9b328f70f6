"""Keeps the load small, by removing the sandboxes and snapshots that lost answers left behind."""

import time

from load.catalog import Catalog
from load.tracker import seconds

# By this age, the client that asked for a snapshot has been told of it, or has given up.
ACKNOWLEDGED_WITHIN_SECONDS = 12


class Cleaner:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.exempt: set[str] = set()
        self.name_in_use = ""
        self._to_kill: set[str] = set()

    def kill(self, sandbox: str) -> None:
        self._to_kill.add(sandbox)
        self.catalog.kill(sandbox)

    def sweep(self) -> None:
        catalog = self.catalog
        api = self.catalog.api
        if (sandboxes := api.call(None, "GET", "/v2/sandboxes")).ok:
            for it in sandboxes.json():
                if (
                    it["sandboxID"] in self._to_kill
                    or it["metadata"]["tag"] in catalog.unacknowledged
                ):
                    catalog.kill(it["sandboxID"])
        if (snapshots := api.call(None, "GET", "/snapshots")).ok:
            for it in snapshots.json():
                is_old = seconds(it["createdAt"]) < time.time() - ACKNOWLEDGED_WITHIN_SECONDS
                if it["names"] and self.name_in_use not in it["names"]:
                    catalog.delete_snapshot(it["names"][0], by_name=True)
                elif is_old and not it["names"] and it["snapshotID"] not in self.exempt:
                    catalog.delete_snapshot(it["snapshotID"])
