"""A guest's processes are frozen for a capture: with several vCPUs, and when something is stuck."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

from e2b import Template

from builds import build, start
from random_draws import shared_after_a_fork
from region import wait_for
from sandboxes import PATIENCE_SECONDS, create, fork, shell

ASK_THE_AGENT = """
import http.client
agent = http.client.HTTPConnection("10.255.255.2", 49983)
agent.request("GET", "/health")
assert agent.getresponse().status < 300
"""


def test_no_process_runs_before_the_reseed_on_either_of_two_vcpus(region):
    build(Template().from_template("base"), "pair", cpu_count=2)
    parent = start("pair")
    assert shell(parent, "nproc") == "2"
    assert shared_after_a_fork(parent, processes=2) == 0


def start_with_its_own_init():
    init = r"printf '#!/bin/sh\nwhile sleep 1; do touch /tmp/alive; done' >/sbin/init"
    recipe = Template().from_template("base").run_cmd([init, "chmod +x /sbin/init"], user="root")
    build(recipe.set_start_cmd("/sbin/init", "true"), "with-init")
    return start("with-init")


def test_a_disks_own_init_and_the_commands_beside_its_agent_are_frozen(region):
    parent = start_with_its_own_init()
    assert shell(parent, "cat /proc/1/cgroup") == "0::/init.scope"
    assert shared_after_a_fork(parent, processes=1) == 0
    again = "sudo rm -f /tmp/alive; until [ -e /tmp/alive ]; do sleep 0.1; done; echo thawed"
    assert shell(fork(parent, "same-host"), again) == "thawed"


def test_a_guest_whose_worker_dies_after_freezing_it_thaws_itself(region):
    sandbox = create()
    worker = region.worker_of(sandbox.sandbox_id)
    vmm = region.vmm_of(worker, sandbox.sandbox_id).pid
    shell(sandbox, "(until [ -e stop ]; do sleep 0.2; done; touch stopped) >/dev/null 2>&1 &")
    [name] = set(re.findall(r"/(vm-\d+)/run ", Path(f"/proc/{vmm}/mountinfo").read_text()))
    scratch = Path(f"/proc/{region.nodes[worker]['pid']}/cwd").resolve()
    [path] = scratch.glob(f"*/{name}/agent.sock")

    with region.down(worker), socket.socket(socket.AF_UNIX) as line:
        line.connect(str(path))
        line.sendall(b'{"version":1,"nonce":7,"unix_nanos":0,"identity":null,"freeze":true}\n')
        with line.makefile() as replies:
            reply = json.loads(replies.readline())
        assert (reply["nonce"], reply["error"], reply["features"]) == (7, None, ["freeze"])
        # The agent answers only on its serial line for as long as the guest is frozen.
        ask = ["nsenter", f"--net=/proc/{vmm}/ns/net", sys.executable, "-c", ASK_THE_AGENT]
        subprocess.run(ask, check=True, timeout=PATIENCE_SECONDS)
    assert shell(sandbox, "touch stop; until [ -e stopped ]; do sleep 0.1; done; echo ok") == "ok"


CONTAINER = """set -e
sudo sh -ec 'ip netns add box; ip link add out type veth peer name in netns box
ip address add 172.17.0.1/16 dev out; ip link set out up; ip address add 192.0.2.1/32 dev lo
ip -n box address add 172.17.0.2/16 dev in; ip -n box link set in up
ip -n box route add default via 172.17.0.1'
python3 -m http.server 7000 >/dev/null 2>&1 &
until curl -s localhost:7000 >/dev/null; do sleep 0.2; done
for peer in 192.0.2.1 172.17.0.1; do
    read="exec 3<>/dev/tcp/$peer/7000; echo connected; cat <&3"
    sudo ip netns exec box bash -c "$read" >$peer 2>&1 &
    until grep -qs connected $peer; do sleep 0.1; done
done
"""


def test_a_containers_inherited_connection_is_reset_unless_its_peer_is_in_the_guest(region):
    """The guest answers for 192.0.2.1 itself, but has no network with that address."""
    # Only a guest with its own init has the drivers for containers.
    parent = start_with_its_own_init()
    shell(parent, CONTAINER)
    child = fork(parent, "same-host")
    wait_for("the reader to fail", lambda: "reset" in child.files.read("192.0.2.1"))
    assert child.files.read("172.17.0.1") == parent.files.read("192.0.2.1") == "connected\n"
