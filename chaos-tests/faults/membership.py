"""An operator replaces a control node, whatever else is going on."""

import re
import shutil
import signal

from faults.processes import send
from faults.targets import Fault, Targets
from region import wait_for
from rig.cluster import CONTROL_PORT

ATTEMPT_SECONDS = 15


def replace_control(targets: Targets, fault: Fault) -> None:
    """Replaces a control node with one on the same host, with an empty folder and a new id."""
    cluster = targets.cluster
    host = fault.set_target(fault.rng.choice(cluster.controls))
    old = host.number
    new = max(control.number for control in cluster.controls) + 1

    def change(*verb: str) -> bool:
        url = fault.rng.choice(cluster.urls)
        succeeded, said = cluster.run_cli(url, "cluster", *verb, seconds=ATTEMPT_SECONDS)
        targets.workload.findings.note(f"cluster {' '.join(verb)}: {said}")
        return succeeded

    def has_ended() -> bool:
        return not send([process.pid for process in host.find("control")], signal.SIGKILL)

    wait_for(f"{host.name} to run", lambda: host.find("control"))
    with host.kept_down():
        wait_for(f"control node {old} to be removed", lambda: change("remove", str(old)))
        wait_for(f"{host.name} to end", has_ended)
        shutil.rmtree(host.disk / "state")
        config = re.sub(r"(?m)^ *(id|peers|join) = .*\n", "", host.config.read_text())
        host.config.write_text(f"id = {new}\njoin = true\n{config}")
        host.number = new
    address = f"{host.address}:{CONTROL_PORT}"
    wait_for(f"control node {new} to be added", lambda: change("add", str(new), address))
    fault.hits = 1
