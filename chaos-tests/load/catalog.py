"""The operations on sandboxes and snapshots, each written to the history as steps of the model.

The model is `linearizable/src/model.rs`. A request that is known to have changed nothing and shown
nothing leaves no step.
"""

import itertools
import json
import secrets
import threading
import time
from pathlib import Path
from typing import Any

from load.api import Answer, Api
from load.tracker import TrackedSandbox, Tracker, seconds

DAY_SECONDS = 86400
# This lifetime rounds to zero days. Only `set_timeout` gives more, so its value can be read back.
LIFETIME_SECONDS = DAY_SECONDS // 4
KILLED = "it was killed"

Step = dict[str, Any]


def step(name: str, **data: object) -> Step:
    return {"step": name, **data}


class Catalog:
    def __init__(self, api: Api, tracker: Tracker) -> None:
        self.api = api
        self.tracker = tracker
        # The `tag`, from its metadata, of each sandbox that may exist though no client was told of
        # it.
        self.unacknowledged: set[str] = set()
        self._tags = itertools.count()
        self._days = itertools.cycle(range(1, 3000))
        self._history: list[Step] = []
        self._lock = threading.Lock()

    def create(
        self,
        template: str,
        autosave: dict[str, Any] | None = None,
        key: str | None = None,
    ) -> TrackedSandbox | None:
        tag = key or str(next(self._tags))
        body = {"templateID": template, "timeout": LIFETIME_SECONDS, "metadata": {"tag": tag}}
        body |= {"autosave": autosave} if autosave else {}
        operation, headers = (
            ("create-with-key", {"Idempotency-Key": key}) if key else ("create", {})
        )
        answer = self.api.call(operation, "POST", "/v2/sandboxes", body, headers)
        if not answer.ok:
            if not key or answer.status == 409:
                self.unacknowledged.add(tag)
            return None
        created = self._track(answer, answer.json(), template != "base", autosave, None)
        if key:
            self._record(f"key {key}", answer, step("create-with-key", sandbox=created.id))
        return created

    def fork(self, parent: TrackedSandbox, placement: str) -> TrackedSandbox | None:
        tag = str(next(self._tags))
        body = {"timeout": LIFETIME_SECONDS, "children": [{"metadata": {"tag": tag}}]}
        path = f"/sandboxes/{parent.id}/fork"
        headers = {"Forkyard-Placement": placement}
        answer = self.api.call(f"fork-{placement}", "POST", path, body, headers)
        self._record_outcome(parent.id, answer, {201: step("saw-alive")})
        if answer.ok and (child := answer.json()[0].get("sandbox")):
            return self._track(answer, child, parent.has_ledger, parent.autosave, parent)
        self.unacknowledged.add(tag)
        return None

    def get(self, sandbox: str) -> Answer:
        answer = self.api.call("get", "GET", f"/sandboxes/{sandbox}")
        known = {}
        if answer.ok:
            detail = answer.json()
            self.tracker.update(detail)
            days = round((seconds(detail["endAt"]) - time.time()) / DAY_SECONDS)
            paused = detail["state"] == "paused"
            known[200] = step("get", paused=paused, epoch=detail["epoch"], days=days)
        return self._record_outcome(sandbox, answer, known)

    def pause(self, sandbox: str) -> Answer:
        answer = self.api.call("pause", "POST", f"/sandboxes/{sandbox}/pause", {})
        known = {204: step("pause"), 409: step("saw-paused")}
        if answer.status == 409:
            # If the sandbox has lost its run, only its detail says so.
            self.get(sandbox)
        return self._record_outcome(sandbox, answer, known, known[204])

    def resume(self, sandbox: str, placement: str = "auto", memory: bool = True) -> Answer:
        path = f"/v2/sandboxes/{sandbox}/connect"
        body = {"timeout": LIFETIME_SECONDS, "memory": memory}
        answer = self.api.call("resume", "POST", path, body, {"Forkyard-Placement": placement})
        known = {201: step("resume"), 200: step("saw-running")}
        return self._record_outcome(sandbox, answer, known, known[201], step("fall-back"))

    def rollback(self, sandbox: str, snapshot: str) -> Answer:
        path = f"/sandboxes/{sandbox}/rollback"
        answer = self.api.call("rollback", "POST", path, {"snapshotID": snapshot})
        known = {200: step("rollback")}
        return self._record_outcome(sandbox, answer, known, known[200], step("fall-back"))

    def checkpoint(self, sandbox: TrackedSandbox) -> str | None:
        """Runs a command, and gives the checkpoint that was taken before it."""
        path = f"/sandboxes/{sandbox.id}/checkpoints"
        mark = secrets.token_hex(8)
        if not self.api.call(None, "PUT", path, {"keep": 1}).ok:
            return None
        start = json.dumps({"process": {"cmd": "/bin/true", "args": [mark]}}).encode()
        headers = sandbox.headers() | {"Content-Type": "application/connect+json"}
        body = len(start).to_bytes(5) + start
        ran = self.api.call("checkpoint", "POST", "/process.Process/Start", body, headers)
        if not ran.ok or '"end"' not in ran.text:
            return None
        listed = self.api.call(None, "GET", path)
        taken = listed.json() if listed.ok else []
        return next((it["snapshotID"] for it in taken if mark in it["command"]), None)

    def set_timeout(self, sandbox: str) -> Answer:
        days = next(self._days)
        path = f"/sandboxes/{sandbox}/timeout"
        answer = self.api.call("set-timeout", "POST", path, {"timeout": days * DAY_SECONDS})
        known = {204: step("set-timeout", days=days), 409: step("saw-paused")}
        return self._record_outcome(sandbox, answer, known, known[204])

    def kill(self, sandbox: str) -> Answer:
        answer = self.api.call("kill", "DELETE", f"/sandboxes/{sandbox}")
        if answer.ok:
            self.tracker.mark_ended(sandbox, KILLED)
        return self._record_outcome(sandbox, answer, {204: step("kill")}, step("kill"))

    def snapshot(self, sandbox: str, name: str | None = None) -> str | None:
        answer = self.api.call(
            "snapshot", "POST", f"/sandboxes/{sandbox}/snapshots", {"name": name}
        )
        self._record_outcome(sandbox, answer, {201: step("saw-alive")})
        snapshot = str(answer.json()["snapshotID"]) if answer.ok else None
        # A 404 or a 409 may mean that the snapshot was made, and deleted before the answer.
        if name and (answer.ok or answer.open or answer.status in (404, 409)):
            self._record(f"name {name}", answer, step("name", snapshot=snapshot), answer.ok)
        return snapshot

    def look_up(self, name: str) -> None:
        answer = self.api.call("look-up", "GET", f"/snapshots?name={name}")
        if answer.ok:
            found = next((snapshot["snapshotID"] for snapshot in answer.json()), None)
            self._record(f"name {name}", answer, step("look-up", snapshot=found))

    def delete_snapshot(self, snapshot: str, by_name: bool = False) -> bool:
        """Deletes a snapshot, and returns whether it is known to be gone."""
        answer = self.api.call("delete-snapshot", "DELETE", f"/templates/{snapshot}")
        gone = answer.status in (204, 404)
        if by_name and (gone or answer.open):
            self._record(f"name {snapshot}", answer, step("unname", found=answer.ok), gone)
        return gone

    def write_history(self, file: Path) -> int:
        """Writes the history, and returns its length. Snapshots whose ids no request was told
        cannot be told apart, so they share one id.
        """
        with self._lock:
            history = sorted(self._history + self._losses(), key=lambda line: line["called"])
        told = {line["snapshot"] for line in history if line["step"] == "name"} - {None}
        for line in history:
            names_one = line["step"] == "name" or line.get("snapshot")
            if names_one and line["snapshot"] not in told:
                line["snapshot"] = "untold"
        file.write_text("".join(json.dumps(line) + "\n" for line in history))
        return len(history)

    def _losses(self) -> list[Step]:
        """A step for each autosaved sandbox that lost its run, and was left paused unasked."""
        return [
            {"subject": f"sandbox {it.id}", "called": round(move.at * 1e6)} | step("fall-back")
            for it in self.tracker.all()
            for move in it.moves
            if move.cause == "lost"
        ]

    def _track(
        self,
        answer: Answer,
        told: dict[str, Any],
        has_ledger: bool,
        autosave: dict[str, Any] | None,
        parent: TrackedSandbox | None,
    ) -> TrackedSandbox:
        sandbox = told["sandboxID"]
        token = told["envdAccessToken"]
        workers = [told["workerID"]]
        return self.tracker.add(
            TrackedSandbox(
                sandbox, token, has_ledger, autosave, parent, answer.called, frozenset(workers)
            )
        )

    def _record_outcome(
        self, sandbox: str, answer: Answer, known: dict[int, Step], *maybe: Step
    ) -> Answer:
        subject = f"sandbox {sandbox}"
        if answer.status in known:
            self._record(subject, answer, known[answer.status])
            return answer
        is_gone = answer.status == 404 and f"{subject} was not found" in answer.text
        if is_gone:
            reason = answer.json()["message"].partition("was not found")[2].lstrip(":; ")
            self.tracker.mark_ended(sandbox, reason)
            self._record(subject, answer, step("saw-killed" if reason == KILLED else "saw-lost"))
        # The sandbox may have ended between this request's commit and its answer.
        if answer.open or (is_gone and step("kill") not in maybe):
            for possible in maybe:
                self._record(subject, answer, possible, certain=False)
        return answer

    def _record(self, subject: str, answer: Answer, what: Step, certain: bool = True) -> None:
        called = round(answer.called * 1e6)
        returned = round(answer.returned * 1e6)
        line = {"subject": subject, "called": called, "returned": returned if certain else None}
        with self._lock:
            self._history.append(line | what)
