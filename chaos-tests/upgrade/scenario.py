"""Fills a region of the first release, and rolls it to this build under load.

It takes the steps of `docs/operating.md` and `docs/changelog.md`, in their order. The load and its
invariants are those of a chaos run, in which no fault excuses a loss.
"""

import random
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from findings import Findings
from garage import Garage
from internet import internet
from invariants.recovery import RecoveryChecks
from load.workload import Workload
from region import wait_for
from rig import network
from rig.host import Host
from scenario import check_endings_and_history, start, start_proxy
from upgrade.fleet import Fleet
from upgrade.team_data import TeamData

PLAIN_HTTP = "plain_http = true\n"


def run(
    programs: Path, old: Path, scratch: Path, logs: Path, findings: Findings, seed: int
) -> None:
    rng = random.Random(seed)
    network.become_router()
    with Garage(scratch) as garage, internet(scratch) as world:
        fleet = Fleet(old, scratch, logs, garage, start_proxy(garage, logs, findings, rng), world)
        start(fleet, findings)
        workload = Workload(fleet, findings, rng)
        team_data = TeamData(fleet, world, scratch)
        rollout = RollingUpgrade(fleet, team_data, findings, old, programs / "forkyard")
        with rollout.step("the first release's backup"):
            team_data.check_stored()
            backup = fleet.run("cluster", "backup")
        workload.start()
        try:
            wait_for("the first writes", workload.is_under_way)
            rollout.run()
            workload.stop()
            with rollout.step("everything, at the new level"):
                team_data.check_running()
                team_data.check_stored()
                team_data.check_resumes()
                team_data.check_new_work()
            RecoveryChecks(fleet, workload, findings).check_restores()
        finally:
            check_endings_and_history(programs, fleet, workload, [], logs, findings)
        with rollout.step("the first release's backup, in a new region"):
            fleet.lose_all_but_the_store()
            fleet.run("cluster", "restore", f"{backup['clusterID']}/{backup['backupID']}")
            team_data.check_stored()
            team_data.check(team_data.connect(team_data.autosaved))
            assert not fleet.run("store", "check")["damaged"]


class RollingUpgrade:
    def __init__(
        self, fleet: Fleet, team_data: TeamData, findings: Findings, old: Path, new: Path
    ) -> None:
        self.fleet = fleet
        self.team_data = team_data
        self.findings = findings
        self.old = old
        self.new = new

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        self.findings.note(name, aloud=True)
        yield
        self.findings.count("checks", "steps of the upgrade")

    def run(self) -> None:
        self.fleet.binary = self.new
        with self.step("certificates and keys"):
            self.distribute_files()
        self.controls()
        self.gateways()
        self.workers()
        with self.step("cluster upgrade"):
            levels = self.fleet.run("cluster", "upgrade")
            assert levels == {"previousLevel": 1, "formatLevel": 2}, levels

    def distribute_files(self) -> None:
        certs = self.fleet.certs
        for verb in ["renew", "keys"]:
            command = [str(self.new), "certs", f"--dir={certs}", verb]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for host in self.fleet.hosts.values():
            names = ["ca.pem", f"{host.name}.pem"] + ["control.keys"] * (host.role == "control")
            for name in names:
                shutil.copy(certs / name, host.config.parent)

    def restart(self, host: Host, build: Path) -> None:
        which = "new" if build == self.new else "old"
        with self.step(f"{host.name}, on the {which} build"), self.fleet.stopped(host):
            self.fleet.install(host, build)
            if host.role == "gateway":
                text = host.config.read_text().removeprefix(PLAIN_HTTP)
                host.config.write_text(PLAIN_HTTP * (build == self.new) + text)

    def upgrade_downgrade_upgrade(self, host: Host) -> None:
        """Until the level is raised, a node can return to the old build."""
        for build in (self.new, self.old, self.new):
            self.restart(host, build)

    def wipe_and_restart(self, host: Host) -> None:
        with self.step(f"{host.name}, refilled by the other build"), self.fleet.stopped(host):
            shutil.rmtree(self.fleet.state(host))

    def controls(self) -> None:
        first, second, last = self.fleet.controls
        self.upgrade_downgrade_upgrade(first)
        self.wipe_and_restart(first)
        self.restart(second, self.new)
        self.wipe_and_restart(last)
        assert "control node 3" in self.fleet.refusal("cluster", "upgrade")
        self.restart(last, self.new)
        self.team_data.check_running()

    def gateways(self) -> None:
        first, last = self.fleet.gateways
        self.upgrade_downgrade_upgrade(first)
        self.team_data.check_running()
        assert last.name in self.fleet.refusal("cluster", "upgrade")
        self.restart(last, self.new)

    def workers(self) -> None:
        """Each worker is drained before the next is upgraded, so guests move between the builds."""
        self.upgrade_downgrade_upgrade(self.fleet.workers[0])
        has_checkpoint = self.team_data.detail(self.team_data.undoable)["workerID"]
        for host in self.fleet.workers:
            self.restart(host, self.new)
            if host.name == has_checkpoint:
                assert f"worker {host.name}" in self.fleet.refusal("cluster", "upgrade")
                self.team_data.check_undo()
            with self.step(f"{host.name}, drained for a new pager"):
                self.fleet.run("worker", "drain", host.name)
                with self.fleet.stopped(host):
                    pass
                self.fleet.run("worker", "undrain", host.name)
            self.team_data.check_running()
