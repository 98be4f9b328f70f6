"""The regions of `cluster-configs/`, and what their control nodes can go through."""

import errno
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import pairwise

import pytest

from command_line import CommandLine
from garage import Garage
from hosts import Hosts, private_network
from paths import SUPPORT
from region import stop, wait_for
from sandboxes import PATIENCE_SECONDS

FOUNDERS = ["control-1", "control-2", "control-3"]


@pytest.fixture
def open_example(binary, scratch, shared_region, monkeypatch):
    """Opens an example region. It needs the shared one to have built the template, because its own
    workers have no route to the packages.
    """

    def open_example(example, on_s3):
        garage = None
        if on_s3:
            (scratch / "garage").mkdir()
            garage, config = Garage(scratch / "garage"), scratch / "garage/garage.toml"
            api = 'api_bind_addr = "'
            config.write_text(config.read_text().replace(api + "127.0.0.1", api + "0.0.0.0"))
            stack.enter_context(garage)
        hosts = stack.enter_context(Hosts(binary, scratch, example, garage))
        for name, value in hosts.env.items():
            monkeypatch.setenv(name, value)
        return hosts, stack.enter_context(CommandLine(binary, scratch))

    with private_network(), ExitStack() as stack:
        yield open_example


@pytest.fixture
def three(open_example):
    hosts, forkyard = open_example("three-controls", on_s3=True)
    for node in ["worker-1", "worker-2", "gateway", *FOUNDERS]:
        hosts.start(node)
    return hosts, forkyard, hosts.first_sandbox()


def put_off(hosts, sandbox, seconds=1800):
    return hosts.http.post(f"/sandboxes/{sandbox}/timeout", json={"timeout": seconds})


@contextmanager
def writing(hosts, sandbox):
    """Makes one change after another, none of which may fail. Yields when each was answered."""
    answered, done = [], threading.Event()

    def write():
        while not done.wait(0.01):
            put_off(hosts, sandbox).raise_for_status()
            answered.append(time.monotonic())

    def some_more():
        count = len(answered) + 5
        wait_for("changes to be answered", lambda: writer.done() or len(answered) >= count)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            some_more()
            yield answered
            some_more()
        finally:
            done.set()
        writer.result()


def longest_gap(times):
    return f"{max(later - earlier for earlier, later in pairwise(times)):.2f} s"


def test_one_host_runs_a_sandbox_and_loses_nothing_to_a_full_disk(open_example, scratch, request):
    disk = scratch / "control"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", disk], check=True))
    hosts, forkyard = open_example("one-host", on_s3=False)
    for node in ["gateway", "worker", "control"]:
        hosts.start(node)
    sandbox = hosts.first_sandbox()
    shell = hosts.shell(sandbox)
    shell("echo kept >/dev/shm/note")

    assert put_off(hosts, sandbox, 3600).is_success
    with pytest.raises(OSError) as full, (disk / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 16))
    assert full.value.errno == errno.ENOSPC
    # Each timeout is an hour more than the last, so the deadline tells which were kept.
    hours = 1
    while hours < 5000 and put_off(hosts, sandbox, (hours + 1) * 3600).is_success:
        hours += 1
    assert hosts.nodes["control"].wait(PATIENCE_SECONDS) == 1
    assert f"error: the disk of {disk} is full" in hosts.log("control")
    assert shell("cat /dev/shm/note") == "kept"

    (disk / "ballast").unlink()
    hosts.start("control")
    hosts.wait_until_agreed()
    ends = datetime.fromisoformat(hosts.http.get(f"/sandboxes/{sandbox}").json()["endAt"])
    assert ends.timestamp() > time.time() + (hours - 0.5) * 3600
    [child] = forkyard("fork", sandbox).split()
    assert forkyard.sh(child, "cat /dev/shm/note") == "kept"
    assert forkyard.json("store", "check")["damaged"] == []


def test_every_control_node_is_replaced_while_the_region_serves(three):
    hosts, forkyard, sandbox = three
    forkyard.sh(sandbox, "echo kept >/dev/shm/note")

    def add(number):
        node = f"control-{number}"
        text = hosts.files["control-4"].replace("id = 4", f"id = {number}")
        hosts.files[node] = text.replace("10.0.0.14", f"10.0.0.1{number}")
        hosts.start(node)
        wait_for(f"{node} to listen", lambda: "listening" in hosts.log(node))
        forkyard("cluster", "add", str(number), hosts.listen(node))

    leader = hosts.wait_until_agreed()["leader"]
    dead, follower = sorted({1, 2, 3} - {leader})
    with writing(hosts, sandbox) as answered:
        hosts.nodes[f"control-{dead}"].kill()
        assert "no quorum" in forkyard.refusal("cluster", "remove", str(follower))
        forkyard("cluster", "remove", str(dead))
        add(4)
        for old, new in [(follower, 5), (leader, 6)]:
            add(new)
            forkyard("cluster", "remove", str(old))
            assert hosts.nodes[f"control-{old}"].wait(PATIENCE_SECONDS) == 78
            assert "was removed from its region" in hosts.log(f"control-{old}")
    print("the longest wait for a change:", longest_gap(answered))

    status = hosts.wait_until_agreed()
    assert [node["id"] for node in status["controls"]] == [4, 5, 6]
    # Neither the gateway nor the workers have any of these control nodes in their configs.
    hosts.nodes[f"control-{status['leader']}"].kill()
    [child] = forkyard("fork", sandbox, "--placement=other-host").split()
    assert forkyard.sh(child, "cat /dev/shm/note") == "kept"


def test_changes_wait_out_the_loss_of_the_leader_and_none_fails(three):
    hosts, _, sandbox = three

    @contextmanager
    def killed(node):
        hosts.nodes[node].kill()
        yield
        hosts.start(node)

    @contextmanager
    def stopped(node):
        stop(hosts.nodes[node].pid)
        yield
        hosts.nodes[node].send_signal(signal.SIGCONT)

    for lost in [killed, stopped, hosts.cut_off] * 3:
        leader = hosts.wait_until_agreed()["leader"]
        with ExitStack() as loss:
            with writing(hosts, sandbox) as answered:
                loss.enter_context(lost(f"control-{leader}"))
            assert hosts.status()["leader"] not in (leader, None)
        print(f"{lost.__name__}: no change was answered for", longest_gap(answered))


def test_without_a_quorum_changes_are_refused_and_sandboxes_serve(three):
    hosts, forkyard, sandbox = three
    forkyard("cp", SUPPORT / "guest_site.py", f"{sandbox}:")
    forkyard.sh(sandbox, "python3 guest_site.py")
    script = "echo began; read -r word; echo $word"
    command = forkyard.start("exec", "-i", sandbox, "sh", "-c", script, stdin=subprocess.PIPE)
    assert command.stdout.readline() == "began\n"
    shell = hosts.shell(sandbox)

    leader = hosts.wait_until_agreed()["leader"]
    lost = [f"control-{number}" for number in (leader, leader % 3 + 1)]
    for node in lost:
        hosts.nodes[node].kill()
    # Together, these two refusals take longer than a worker's lease.
    assert put_off(hosts, sandbox).status_code == 503
    assert hosts.http.post("/sandboxes", json={"templateID": "base"}).status_code == 503

    status = hosts.status()
    assert status["leader"] is None
    assert sorted(node["reachable"] for node in status["controls"]) == [False, False, True]
    shown = forkyard.attempt("cluster", "status")
    assert "no control node leads a quorum" in shown.stderr and "worker-2" in shown.stdout
    assert command.communicate("alive\n", PATIENCE_SECONDS) == ("alive\n", "")
    assert shell("echo new") == "new"
    preview = hosts.http.get("/page", headers={"Host": f"8000-{sandbox}.localhost"})
    assert preview.raise_for_status().json()["path"] == "/page"

    hosts.start(lost[0])
    wait_for("a quorum", lambda: put_off(hosts, sandbox).is_success)
    [child] = forkyard("fork", sandbox).split()
    assert forkyard.sh(child, "echo again") == "again"
