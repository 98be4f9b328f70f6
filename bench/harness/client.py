"""The public API, through a client that adds as little time of its own as it can."""

import json
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from harness.guest import PATIENCE_SECONDS, Guest
from harness.host import Stopwatch
from harness.results import Start
from region import MIB, Region

LIFETIME_SECONDS = 3600


class Client:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.address = urlsplit(region.env["E2B_API_URL"]).netloc

    def connect(self) -> HTTPConnection:
        return HTTPConnection(self.address, timeout=PATIENCE_SECONDS)

    def lines(self, path: str, body: dict[str, object], placement: str = "") -> Iterator[Any]:
        """Each value of the answer to a POST, as it arrives."""
        headers = {"X-API-Key": self.region.env["E2B_API_KEY"], "Accept": "application/x-ndjson"}
        headers |= {"Content-Type": "application/json"}
        headers |= {"Forkyard-Placement": placement} if placement else {}
        with closing(self.connect()) as connection:
            connection.request("POST", path, json.dumps(body).encode(), headers)
            response: HTTPResponse = connection.getresponse()
            if response.status != 201:
                raise RuntimeError(f"{path} answered {response.status}: {response.read()!r}")
            yield from map(json.loads, response)

    def create(self, source: str = "base", placement: str = "") -> "Sandbox":
        watch = Stopwatch()
        body = {"templateID": source, "timeout": LIFETIME_SECONDS}
        [answer] = self.lines("/v2/sandboxes", body, placement)
        return Sandbox(self, answer, watch)


class Sandbox(Guest):
    """A sandbox that has just answered its handshake, in a request that began with `watch`."""

    def __init__(self, client: Client, answer: dict[str, Any], watch: Stopwatch) -> None:
        total = watch.total()
        timings = answer["timings"]
        self.client = client
        self.id = answer["sandboxID"]
        self.worker = answer["workerID"]
        headers = {"E2b-Sandbox-Id": self.id, "X-Access-Token": answer["envdAccessToken"]}
        super().__init__(client.connect, headers)
        phases = {
            "api and commit": total - sum(timings.values()),
            "capture and wait": timings["waitMs"],
            "restore": timings["restoreMs"],
            "guest": timings["handshakeMs"],
        }
        self.start = Start(watch, total, phases)

    def fork_many(self, count: int, placement: str = "same-host") -> list["Sandbox"]:
        """Forks `count` children, and returns them in the order that they became ready."""
        watch = Stopwatch()
        body = {"count": count, "timeout": LIFETIME_SECONDS}
        children = []
        for line in self.client.lines(f"/sandboxes/{self.id}/fork", dict(body), placement):
            if "error" in line:
                raise RuntimeError(f"a child failed: {line['error']}")
            children.append(Sandbox(self.client, line["sandbox"], watch))
        return children

    def fork(self, placement: str = "same-host") -> "Sandbox":
        [child] = self.fork_many(1, placement)
        return child

    def metric(self, name: str) -> float:
        """A metric of this sandbox's worker."""
        return self.client.region.metric(self.worker, name)

    def paused_ms(self) -> float:
        """The total time for which this sandbox's worker has stopped guests to capture them."""
        return self.metric("forkyard_capture_pause_seconds_sum") * 1000

    def snapshot(self) -> str:
        """Takes a snapshot, and returns its id once it is durable."""
        [answer] = self.client.lines(f"/sandboxes/{self.id}/snapshots", {})
        return str(answer["snapshotID"])

    def fetched_mib(self) -> float:
        """All that this sandbox's worker has ever fetched."""
        return self.client.region.fetched_bytes(self.worker) / MIB

    def kill(self) -> None:
        self.client.region.api("DELETE", f"/sandboxes/{self.id}").raise_for_status()
