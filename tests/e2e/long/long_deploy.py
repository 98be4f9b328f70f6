"""An operator follows docs/deploying.md: every command block of it, in order, as it is written.

The hosts run systemd, sshd and apt. They share this kernel, a folder stands in for Debian's mirror,
and they are given the guests' image, since they have no route out.
"""

import json
import os
import re
import shutil
import subprocess
import time
import tomllib
from contextlib import ExitStack, suppress

import httpx
import pytest

from garage import Garage
from hosts import EXAMPLES, ip, private_network
from machines import Machine
from paths import CHECKOUT
from region import wait_for

PAGE = CHECKOUT / "docs/deploying.md"
CONTROLS = ["10.0.0.11", "10.0.0.12", "10.0.0.13"]
WORKERS = ["10.0.0.21", "10.0.0.22"]
LATER_WORKER, STORE, DESK = "10.0.0.23", "10.0.0.5", "10.0.0.2"
NOTE = "written before the fork"
BLOCK_SECONDS = 900


class Operator:
    """Someone with no privilege on their own machine, one shell, and the page."""

    def __init__(self, desk, env, stack):
        self.desk, self.sections = desk, {}
        # The one departure from the page, since this machine may have no KVM.
        page = PAGE.read_text().replace("\nforkyard init ", "\nforkyard init --accelerator tcg ")
        for section in re.split(r"^## ", page, flags=re.M):
            if blocks := re.findall(r"^```sh\n(.*?)^```$", section, flags=re.M | re.S):
                self.sections[section.partition("\n")[0]] = "".join(blocks)
        variables = [f"{name}={value}" for name, value in env.items()]
        shell = desk.enter(*variables, "runuser", "-u", "me", "--", "bash", "-euo", "pipefail")
        self.output = desk.folder / "output"
        with self.output.open("a") as output:
            self.shell = subprocess.Popen(
                shell, stdin=subprocess.PIPE, stdout=output, stderr=output, text=True, bufsize=1
            )
        stack.callback(self.shell.stdin.close)
        self.type("cd ~/packages")

    def type(self, commands):
        """Runs commands, and returns what they print. Any that fails ends the shell."""
        self.desk.path("/tmp/typed").write_text(commands)
        self.output.write_text("")
        self.shell.stdin.write(". /tmp/typed </dev/null; echo TYPED\n")

        def is_done():
            return self.shell.poll() is not None or self.output.read_text().endswith("TYPED\n")

        try:
            wait_for("the commands", is_done, BLOCK_SECONDS)
        finally:
            print(commands, printed := self.output.read_text(), sep="\n")
        assert self.shell.poll() is None, f"a command failed:\n{printed[-3000:]}"
        return printed.removesuffix("TYPED\n").strip()

    def follow(self, heading):
        assert heading == next(iter(self.sections)), "the page has another section first"
        started = time.monotonic()
        printed = self.type(self.sections.pop(heading))
        print(f"== {heading}: {time.monotonic() - started:.0f} s")
        return printed

    def json(self, command):
        return json.loads(self.type(f"{command} --json"))

    def findings(self, host):
        found = self.json(f"ssh root@{host} forkyard doctor")
        return {(it["check"], it["verdict"]) for it in found}

    def worker_of(self, variable):
        sandbox, listed = self.type(f"echo ${variable}"), self.json("forkyard ls")
        [worker] = (it["workerID"] for it in listed if it["sandboxID"] == sandbox)
        return worker


def print_log(machine):
    log = "journalctl --unit='forkyard*' --unit=prometheus --lines=30 --output=cat"
    print(machine.address, machine.run(log, check=False), sep="\n")


@pytest.fixture
def guests_image(binary, scratch):
    config = tomllib.loads((EXAMPLES / "one-host/worker.toml").read_text())
    del config["metrics_listen"]
    config |= {"dir": str(scratch), "accelerator": "tcg"}
    subprocess.run([binary, "preflight", json.dumps(config)], check=True)


@pytest.fixture
def fleet(scratch, guests_image):
    with private_network(), ExitStack() as stack:
        ip(f"address add {STORE}/24 dev lan")
        garage = Garage(scratch)
        config = scratch / "garage.toml"
        config.write_text(config.read_text().replace(f"127.0.0.1:{garage.port}", f"{STORE}:3900"))
        stack.enter_context(garage)

        machines = {}
        for address in [DESK, *CONTROLS, *WORKERS, LATER_WORKER]:
            machines[address] = stack.enter_context(Machine(scratch, address))
            machines[address].boot()
        for machine in machines.values():
            machine.wait_for_boot()

        desk = machines.pop(DESK)
        shutil.copytree(os.environ["FORKYARD_TEST_DIST"], desk.path("/home/me/packages"))
        key = desk.run("""
            useradd me; mkdir /home/me/.ssh; cd /home/me/.ssh
            ssh-keygen -q -t ed25519 -N '' -f id_ed25519
            printf 'StrictHostKeyChecking accept-new\\nLogLevel error\\n' >config
            chown -R me: ..; cat id_ed25519.pub
        """)
        for machine in machines.values():
            machine.run(f"mkdir -p /root/.ssh; echo '{key}' >/root/.ssh/authorized_keys")
            # pytest shows this when the test has failed.
            stack.callback(print_log, machine)
        yield Operator(desk, garage.env, stack), machines


def scraped():
    """The nodes that Prometheus finds up."""
    url = f"http://{CONTROLS[2]}:9090/api/v1/query?query=up==1"
    with suppress(httpx.HTTPError):
        answer = httpx.get(url, trust_env=False).raise_for_status().json()
        return {it["metric"]["node"] for it in answer["data"]["result"]}


def main_pid(machine, role):
    return machine.run(f"systemctl show --value --property=MainPID forkyard-{role}")


def vmms(machine):
    """The cgroups of each VMM on a machine, by the VMM's pid."""
    script = 'for it in $(grep -ls ^qemu /proc/*/comm); do echo $it $(cat "${it%comm}cgroup"); done'
    return dict(line.split(" ", 1) for line in machine.run(script).splitlines())


def test_the_deployment_page(fleet):
    operator, hosts = fleet
    first = hosts[CONTROLS[0]]
    assert len(first.run("cat /proc/net/route").splitlines()[1:]) == 1, "it has a route out"

    operator.follow("1. Get the packages")
    operator.follow("2. Write the region's files")
    operator.follow("3. Install")
    assert first.run("systemctl list-units --state=active --no-legend 'forkyard*'") == ""
    assert "--controls" in first.run("zcat /usr/share/man/man1/forkyard-init.1.gz | tr -d '\\\\'")
    assert "doctor" in first.run("cat /usr/share/bash-completion/completions/forkyard")
    assert first.run("dpkg --verify forkyard; ls /usr/share/forkyard") == "grafana\nprometheus"

    assert operator.follow("4. Check the hosts").count(", 0 failed") == 5
    assert {("peers", "warn"), ("store", "ok"), ("network", "ok")} <= operator.findings(WORKERS[0])

    operator.follow("5. Start")
    status = operator.json("forkyard cluster status")
    assert status["leader"] and len(status["controls"]) == 3
    assert NOTE in operator.follow("6. Fork across hosts")
    assert {operator.worker_of("parent"), operator.worker_of("child")} == {"worker-1", "worker-2"}
    assert {it for check, it in operator.findings(WORKERS[0]) if check == "peers"} == {"ok"}

    operator.follow("7. Watch it")
    nodes = {"control-1", "control-2", "control-3", "gateway-1", "worker-1", "worker-2"}
    wait_for("Prometheus to scrape every node", lambda: scraped() == nodes)

    for role, other in [("control", "gateway"), ("gateway", "control")]:
        pid = main_pid(first, role)
        assert first.run(f"stat --format=%U /proc/{pid}") == f"forkyard-{role}"
        assert re.search(r"NoNewPrivs:\s1\nSeccomp:\s2", first.run(f"cat /proc/{pid}/status"))
        for secret in [f"{other}/config.toml", "store.env"]:
            read = f"runuser -u forkyard-{role} cat /etc/forkyard/{secret} 2>&1"
            assert "Permission denied" in first.run(read, check=False)

    # Both workers restart under their sandboxes, which keep their processes and their limits.
    before = {host: (main_pid(hosts[host], "worker"), vmms(hosts[host])) for host in WORKERS}
    assert operator.follow("Restarting and upgrading").endswith(NOTE)
    for host, (pid, old) in before.items():
        kept = {vmm: cgroups for vmm, cgroups in vmms(hosts[host]).items() if vmm in old}
        assert main_pid(hosts[host], "worker") != pid
        assert kept and all(old[vmm] == cgroups for vmm, cgroups in kept.items())

    crashed = main_pid(first, "gateway")
    first.run(f"kill -KILL {crashed}")
    assert operator.type("until forkyard exec $parent cat note; do sleep 1; done").endswith(NOTE)

    operator.follow("Adding a worker")
    operator.follow("Installing the tarball")
    later = hosts[LATER_WORKER]
    operator.type(f"until ssh root@{LATER_WORKER} forkyard doctor --ready; do sleep 2; done")

    operator.follow("Removing")
    wait_for("its VMMs to end", lambda: not vmms(hosts[WORKERS[1]]))
    for sandbox in ["parent", "child"]:
        assert operator.type(f"forkyard exec ${sandbox} cat note") == NOTE
    assert operator.sections == {}

    operator.type("forkyard worker drain worker-3; forkyard worker remove worker-3")
    state = "systemctl show --value --property=ActiveState,ExecMainStatus forkyard-worker"
    wait_for("it to stop for good", lambda: sorted(later.run(state).split()) == ["78", "failed"])
