"""Requests to either gateway, with what is known of each one's effect."""

import json
import random
import re
import time
from dataclasses import dataclass
from typing import Any

import httpx

from findings import Findings
from rig.cluster import Cluster

PATIENCE_SECONDS = 8.0
# No fault takes anything from the store. Every answer is searched for this, because a sandbox or
# snapshot that lost an object may be deleted before the last check.
LOST_OBJECT = re.compile("is missing from the store|in the store is damaged")


@dataclass(frozen=True)
class Answer:
    # The HTTP status, or 0 if there was no answer.
    status: int
    text: str
    called: float
    returned: float
    # True if the request failed, yet may have had an effect, or may still have one.
    open: bool

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> Any:
        return json.loads(self.text)


class Api:
    def __init__(self, cluster: Cluster, findings: Findings, rng: random.Random) -> None:
        self.cluster = cluster
        self.findings = findings
        self.rng = rng
        self.patience = PATIENCE_SECONDS

    def call(
        self,
        operation: str | None,
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
    ) -> Answer:
        """Sends a request. Without the name of an operation, it is neither counted nor logged.

        A body of bytes is sent as it is, and any other as JSON.
        """
        payload: dict[str, Any] = {"content" if isinstance(body, bytes) else "json": body}
        headers = {"X-API-KEY": self.cluster.key} | (headers or {})
        timeout = httpx.Timeout(self.patience, connect=1.5)
        called = time.time()
        status = 0
        text = "no gateway could be reached"
        is_open = False
        for url in self.rng.sample(self.cluster.urls, len(self.cluster.urls)):
            try:
                response = self.cluster.http.request(
                    method, url + path, headers=headers, timeout=timeout, **payload
                )
                status = response.status_code
                text = response.text
                is_open = response.headers.get("Should-Retry") == "false"
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
            except httpx.HTTPError as error:
                text = repr(error)
                is_open = True
            break
        answer = Answer(status, text, called, time.time(), is_open)
        if operation:
            outcome = "ok" if answer.ok else "refused" if 400 <= status < 500 else "failed"
            self.findings.count(f"operation {operation}", "unknown" if is_open else outcome)
            about = " ".join(value for name, value in headers.items() if name != "X-API-KEY")
            took = f"{answer.returned - called:.3f} s"
            self.findings.note(
                f"{method} {url}{path} {about} {body}: {status} in {took} {text:.900}"
            )
        if status in (400, 401, 405, 501):
            self.findings.violation(f"{method} {path} was refused as malformed: {text}")
        if LOST_OBJECT.search(text):
            self.findings.violation(f"{method} {path} met a lost object: {text:.900}")
        return answer
