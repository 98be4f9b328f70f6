"""Checks after the faults have healed: nothing is stuck, all that is durable restores, and
everything can be deleted.
"""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from findings import Findings
from invariants.leftovers import Baseline
from invariants.writes import Expectation, States
from load.owner import Writer
from load.workload import Workload
from region import wait_for
from rig.cluster import Cluster

RECOVERY_SECONDS = 90


class RecoveryChecks:
    def __init__(self, cluster: Cluster, workload: Workload, findings: Findings) -> None:
        self.cluster = cluster
        self.workload = workload
        self.findings = findings
        self.catalog = workload.catalog
        self.owners = [workload.writer, *workload.owners]

    def check_restores(self, baseline: Baseline | None = None) -> None:
        self.workload.api.patience = RECOVERY_SECONDS
        self.each([partial(self.check_pause, it) for it in self.live()])
        self.remove_sandboxes(keeping={it.sandbox.id for it in self.live()})
        # Leftovers are looked for before the hosts are restarted, which would clear them.
        if baseline:
            self.expect_none("with everything paused", baseline.on_hosts)
        self.check_store()

        self.findings.note("restoring everything with cold caches", aloud=True)
        self.restart_workers_cold()
        work = [partial(self.check_resume, it) for it in self.live()]
        self.each(work + [partial(self.restore, o, s) for o in self.owners for s in o.snapshots])

    def check_deletion(self, baseline: Baseline, scratch: Path) -> None:
        self.findings.note("deleting everything", aloud=True)
        self.remove_sandboxes(keeping=set())
        while snapshots := self.listed("/snapshots", "snapshotID"):
            for snapshot in snapshots:
                wait_for("a delete", partial(self.catalog.delete_snapshot, snapshot))
        self.expect_none("with everything deleted", baseline.on_hosts)
        self.findings.note("restoring the last backup in another region", aloud=True)
        self.workload.backup_client.check(scratch)
        self.expect_none("with everything deleted", baseline.in_storage)
        self.eventually("the replicas do not reach one index", self.workload.digests.compare)
        # This fetches the reason for each sandbox that no client saw end.
        for sandbox in self.workload.tracker.live():
            self.catalog.get(sandbox.id)

    def live(self) -> list[Expectation]:
        return [it for owner in self.owners for it in owner.sandboxes if not it.sandbox.ended]

    def check_pause(self, it: Expectation) -> None:
        def pauses() -> object:
            return self.catalog.pause(it.sandbox.id).status in (204, 409) or it.sandbox.ended

        self.check_resume(it, origin=it.origin)
        self.eventually(f"sandbox {it.sandbox.id} cannot be paused", pauses)
        it.paused()

    def check_resume(self, it: Expectation, origin: str | None = "resume, cold") -> None:
        def answers() -> object:
            return (self.catalog.resume(it.sandbox.id).ok and it.write()) or it.sandbox.ended

        it.origin = origin
        self.eventually(f"sandbox {it.sandbox.id} is stuck", answers)

    def restore(self, owner: Writer, snapshot: tuple[str, States]) -> None:
        def creates() -> object:
            if it := owner.create_from(snapshot, None):
                self.check_resume(it, "snapshot, cold")
            return it

        self.eventually(f"snapshot {snapshot[0]} cannot be restored", creates)

    def remove_sandboxes(self, keeping: set[str]) -> None:
        def none_is_left() -> bool:
            others = set(self.listed("/v2/sandboxes", "sandboxID")) - keeping
            for sandbox in others:
                self.catalog.kill(sandbox)
            return not others

        self.eventually("some sandboxes cannot be killed", none_is_left)

    def check_store(self) -> None:
        _, report = self.cluster.run_cli(self.cluster.urls[0], "store", "check", seconds=300)
        self.findings.note(f"store check: {report}")
        if not isinstance(report, dict) or report["damaged"] or not report["snapshots"]:
            self.findings.violation(f"`forkyard store check` says: {report}")

    def restart_workers_cold(self) -> None:
        with ExitStack() as down:
            for host in self.cluster.workers:
                down.enter_context(host.kept_down())
                host.crash()
                shutil.rmtree(host.disk / "state/cache")
                host.boot()
        wait_for("the workers to return", self.cluster.is_healthy)

    def listed(self, path: str, field: str) -> list[str]:
        def page() -> list[list[str]]:
            answer = self.workload.api.call(None, "GET", path)
            return [[it[field] for it in answer.json()]] if answer.ok else []

        return wait_for(f"an answer to GET {path}", page)[0]

    def each(self, work: list[partial[None]]) -> None:
        for thread in [self.findings.spawn(job) for job in work]:
            thread.join()

    def eventually(self, failure: str, condition: Callable[[], object]) -> None:
        try:
            wait_for(failure, condition, RECOVERY_SECONDS)
        except TimeoutError:
            self.findings.violation(f"{failure}, {RECOVERY_SECONDS} s after healing")

    def expect_none(self, when: str, leftovers: Callable[[], list[str]]) -> None:
        with suppress(TimeoutError):
            wait_for("nothing to be left", lambda: not leftovers(), RECOVERY_SECONDS)
            return
        self.findings.violation(f"{when}, these are left: {'; '.join(leftovers()[:30])}")
