"""Debian's Prometheus, with the shipped config, watching a region that is under load."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from e2b import Sandbox, SandboxException

from command_line import CommandLine
from prometheus import config_of, dashboard_queries, page, promtool, watching
from region import Region, stop, wait_for
from sandboxes import ask_keeper, create, fork, shell, start_keeper

ELSEWHERE = {"Forkyard-Placement": "other-host"}
CONTROLS = ["control-1", "control-2", "control-3"]
# A slow machine may fire these alerts, and they say nothing of what a test broke.
OF_SLOWNESS = {"ForkyardForksSlow", "ForkyardCommitsSlow", "ForkyardLeaderFlapping"}
# The dashboards' lines that have data, but that nothing in the load lifts above zero.
FLAT = {
    "Nodes down",
    "Nodes not ready",
    "Starts: failed",
    "Commits: failed",
    "Entries behind the leader: {{node}}",
    "Failed TLS handshakes: {{node}}",
    "Store trouble: retries",
    "Store trouble: hedged reads",
    "Collection: failures",
    "Failed and suspended runs: {{node}} suspended",
    "Egress: connections",
    "Shrinks and waits: waits for memory",
    "Shrunk and waiting: runs waiting",
    "Shrunk and waiting: workers under pressure",
    "Given back to the host: dropped",
    "Waiting for room: requests",
    "Waiting for room: vCPUs wanted",
    "Waiting for room: GiB wanted",
    "Waits for room, by outcome: {{outcome}}",
}
PHASES = ["order", "wait", "restore", "handshake"]
STARTS = ["create any", "fork same-host", "fork other-host", "resume other-host"]
# For a metric and some labels, the labels' values under which the metric must have risen.
RISEN = {
    ("forkyard_fork_duration_seconds_sum", "placement"): {"same-host", "other-host"},
    ("forkyard_gateway_start_phase_duration_seconds_sum", "kind", "placement", "phase"): {
        f"{start} {phase}" for start in STARTS for phase in PHASES
    },
    ("forkyard_start_phase_duration_seconds_sum", "phase"): set(PHASES[1:]),
    ("forkyard_page_faults_total", "source"): {"host", "write-protect", "store"},
    ("forkyard_page_fault_duration_seconds_sum", "source"): {
        "host",
        "write-protect",
        "store",
        "lender",
    },
    ("forkyard_captured_bytes_total", "kind"): {"memory", "disk"},
    ("forkyard_store_errors_total", "kind"): {"unavailable"},
    ("forkyard_raft_applied_index", "node"): set(CONTROLS),
    ("forkyard_lease_renewed_timestamp_seconds", "node"): {"worker-1", "worker-2"},
}


@pytest.fixture(scope="module")
def watched(binary, garage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    options = ["--controls=3", f"--store={garage.store}", "--accelerator=tcg"]
    options.append("--worker-memory-mib=16384")
    with Region(binary, folder / "region", options, garage.env) as region:
        issue = ["key", "issue", "default", "--scope", "monitor", "--label", "prometheus"]
        with watching(region, folder / "prometheus", CommandLine(binary, folder)(*issue)) as server:
            wait_until_well(region, server)
            yield region, server


def alarms(prometheus):
    return {alert for alert in prometheus.firing() if alert[0] not in OF_SLOWNESS}


def wait_until_well(region, prometheus):
    def is_well():
        ready = prometheus.positive("forkyard_ready", "node")
        return ready == region.nodes.keys() and not alarms(prometheus)

    wait_for("every node to be seen ready, and no alert to fire", is_well)


def wait_for_alarms(prometheus, *expected):
    wait_for(f"{expected} to fire", lambda: alarms(prometheus) >= set(expected), 240)
    assert alarms(prometheus) == set(expected)


def load(region, garage):
    """Uses each feature of a region a little, and leaves a family of sandboxes running."""
    parent = create(allow_internet_access=False)
    start_keeper(parent, 32)
    shell(parent, "dd if=/dev/urandom of=data bs=1M count=4 oflag=direct")
    gateway = config_of(region, "gateway-1")["listen"].replace(":", "/")
    assert shell(parent, f"timeout 5 bash -c ': </dev/tcp/{gateway}' || echo no") == "no"
    checksum = ask_keeper(parent, "checksum")
    with garage.refusing_writes():
        borrower = fork(parent, "other-host")
        assert ask_keeper(borrower, "checksum") == checksum
    region.wait_until_durable(borrower.sandbox_id)
    with ThreadPoolExecutor() as pool:
        children = list(pool.map(fork, [parent] * 4, ["same-host", "other-host"] * 2))
        assert set(pool.map(ask_keeper, children, ["checksum"] * 4)) == {checksum}
    os.kill(
        region.vmm_of(region.worker_of(borrower.sandbox_id), borrower.sandbox_id).pid,
        signal.SIGKILL,
    )
    region.why_it_ends(borrower.sandbox_id)

    # The second resume finds in the host's cache what the first one fetched from the store.
    traveller = create()
    start_keeper(traveller, 16)
    checksum = ask_keeper(traveller, "checksum")
    for headers in (ELSEWHERE, {"Forkyard-Placement": "same-host"}):
        traveller.pause()
        traveller = Sandbox.connect(traveller.sandbox_id, api_headers=headers)
        assert ask_keeper(traveller, "checksum") == checksum
    traveller.kill()
    shell(parent, "head -c 64M /dev/urandom >/dev/shm/freed && rm /dev/shm/freed")


def test_every_query_and_rule_has_data_under_load(watched, garage):
    region, prometheus = watched
    load(region, garage)

    def lacking():
        found = []
        for name, query in dashboard_queries():
            values = [value for _, value in prometheus.series(query)]
            if not values or (name not in FLAT and max(values) <= 0):
                found.append((name, values))
        for (metric, *labels), expected in RISEN.items():
            if still := expected - prometheus.positive(f"delta({metric}[15m])", *labels):
                found.append((metric, still))
        return found

    try:
        wait_for("the load to be scraped, and its garbage collected", lambda: not lacking())
    except TimeoutError:
        pytest.fail(f"these have no data, or have not moved: {lacking()}")
    assert {name for name, _ in dashboard_queries()} >= FLAT
    assert prometheus.positive("forkyard_worker_info", "node") == {"worker-1", "worker-2"}
    assert prometheus.positive("forkyard_vmm_resident_bytes", "kind") == {"private", "shared"}
    running = region.api("GET", "/v2/sandboxes").json()
    # The sandboxes that have ended have no series.
    labelled = prometheus.positive("forkyard_sandbox_memory_bytes", "sandbox")
    assert labelled == {sandbox["sandboxID"][:8] for sandbox in running}
    [counted] = [query for name, query in dashboard_queries() if name == "Running sandboxes"]
    wait_for("the count to agree", lambda: prometheus.series(counted) == [({}, len(running))])
    for node in region.nodes:
        promtool("check", "metrics", text=page(region, node, "/metrics")[1])

    # A rule that is quiet has no result. With `bool` its comparisons keep all that they compare.
    rules = prometheus.rules()
    assert len(rules) > 1
    for rule in rules:
        assert rule["health"] == "ok", rule
        query = re.sub(r" (==|<|>) ", r" \1 bool ", rule["query"]).replace("absent(", "count(")
        if rule["name"] == "ForkyardGatewayErrors":
            # A status has no series until it has been answered.
            query = query.replace("50[0234]", "20[0234]")
        assert prometheus.series(query), query
    assert alarms(prometheus) == set()


def test_killing_a_worker_fires_its_alerts_until_it_is_back(watched):
    region, prometheus = watched
    sandbox = create()
    worker = region.worker_of(sandbox.sandbox_id)
    with region.down(worker):
        wait_for_alarms(prometheus, ("ForkyardNodeDown", worker), ("ForkyardWorkerSilent", None))
        assert "unknown" in prometheus.positive("forkyard_catalog_sandboxes", "state")
    wait_until_well(region, prometheus)
    assert prometheus.positive("forkyard_runs_adopted_total", "node") == {worker}
    assert shell(sandbox, "echo alive") == "alive"


def test_a_stalled_pager_fires_its_alert_while_its_worker_is_still_scraped(watched):
    region, prometheus = watched
    pager = region.pager_of("worker-2").pid
    stop(pager)
    try:
        stalled = ("ForkyardPagerStalled", "worker-2")
        wait_for_alarms(prometheus, stalled, ("ForkyardWorkerSilent", None))
        assert prometheus.positive("up", "node") == region.nodes.keys()
    finally:
        os.kill(pager, signal.SIGCONT)
    wait_until_well(region, prometheus)


def test_without_a_quorum_no_node_is_ready_and_discovery_goes_on(watched):
    region, prometheus = watched
    targets = region.api("GET", "/region/targets").json()
    lost = CONTROLS[1:]
    with ExitStack() as stack:
        for node in lost:
            stack.enter_context(region.stalled(node))
        down = [("ForkyardNodeDown", node) for node in lost]
        wait_for_alarms(prometheus, ("ForkyardNoLeader", None), *down)
        for node in region.nodes.keys() - lost:
            status, reason = page(region, node, "/readyz")
            assert status == 503 and "lead" in reason, node
            assert page(region, node, "/healthz")[0] == 200
        assert region.api("GET", "/region/targets").json() == targets
        with region.stalled(CONTROLS[0]):
            assert region.api("GET", "/region/targets").status_code == 503
    wait_until_well(region, prometheus)
    failed = prometheus.positive("forkyard_lease_renewal_failures_total", "node")
    assert failed == {"worker-1", "worker-2"}


def test_a_store_that_hangs_and_one_that_is_damaged_fire_their_alerts(watched, garage):
    """This test comes last, since the alert for damage keeps firing for an hour."""
    region, prometheus = watched
    sandbox = create()
    home = region.worker_of(sandbox.sandbox_id)
    [away] = {"worker-1", "worker-2"} - {home}
    older = garage.layers()
    with ThreadPoolExecutor() as pool, garage.stalled():
        # The fork's capture has to be uploaded. Whether the child needs the store to start is
        # chance.
        pool.submit(fork, sandbox, "same-host")
        unavailable = ("ForkyardStoreUnavailable", home)
        wait_for("the outage to be told of", lambda: unavailable in prometheus.firing(), 420)
    assert home in prometheus.positive("forkyard_store_retries_total", "node")

    sandbox.pause()
    for key in garage.layers().keys() - older.keys():
        garage.damage(key)
    with pytest.raises(SandboxException, match="damaged"):
        Sandbox.connect(sandbox.sandbox_id, api_headers=ELSEWHERE)
    wait_for("the damage", lambda: ("ForkyardStoreDamaged", away) in prometheus.firing())
    wait_for("the failure", lambda: prometheus.positive("forkyard_start_failures_total", "node"))
