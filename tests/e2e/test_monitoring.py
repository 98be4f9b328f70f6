"""The nodes' metrics and health pages, and the files for Prometheus and Grafana.

`long_prometheus.py` runs them all against a real Prometheus.
"""

import os
import re
import secrets
import shutil
import signal
import subprocess

import httpx
import pytest

from paths import CHECKOUT
from prometheus import SHIPPED, config_of, dashboard_queries, page, promtool
from region import stop, wait_for
from sandboxes import create, fork
from teams import new_team

MANUAL = (CHECKOUT / "docs/monitoring.md").read_text()
RULES = (SHIPPED / "alerts.yml").read_text()
ALERTS = re.findall(r"- alert: (\w+)", RULES)
METRIC = r"forkyard_\w+"


def documented():
    """The manual's table of metrics: for each, the nodes that have it and its labels."""
    table = {}
    for names, node in re.findall(r"^\| (`forkyard_.*?) \| (\w+) \|", MANUAL, re.M):
        for name, labels in re.findall(rf"`({METRIC})(?:\{{(.*?)\}})?`", names):
            table[name] = (node, set(re.findall(r"\w+", labels)))
    return table


def family(name):
    return re.sub(r"(?<=_seconds)_(bucket|sum|count)$", "", name)


def test_promtool_accepts_the_config_and_the_rules_pass_their_tests(binary, scratch):
    folder = shutil.copytree(SHIPPED, scratch / "prometheus")
    (folder / "forkyard.key").touch()
    subprocess.run([binary, "certs", f"--dir={folder}", "add", "gateway"], check=True)
    promtool("check", "config", "--lint-fatal", folder / "prometheus.yml")
    promtool("test", "rules", folder / "alerts.test.yml")


def test_every_alert_has_a_test_a_runbook_and_a_row_in_the_manual():
    tested = re.findall(r"- alertname: (\w+)", (SHIPPED / "alerts.test.yml").read_text())
    runbooks = re.findall(r"^### (Forkyard\w+)$", (CHECKOUT / "docs/runbooks.md").read_text(), re.M)
    assert set(ALERTS) == set(tested) == set(runbooks) != set()
    assert re.findall(r"^\| \[(Forkyard\w+)\]", MANUAL, re.M) == ALERTS
    links = re.findall(r"runbook_url: (.*)", RULES)
    assert links == [f"docs/runbooks.md#{alert.lower()}" for alert in ALERTS]


def test_rules_and_dashboards_ask_only_for_metrics_that_the_manual_lists():
    queries = [RULES, *(query for _, query in dashboard_queries())]
    asked = {family(name) for query in queries for name in re.findall(METRIC, query)}
    assert asked and asked - documented().keys() == set()


def test_every_page_passes_promtool_and_has_what_the_manual_says(region):
    parent = create()
    child = fork(parent, "other-host")
    for id in (parent.sandbox_id, child.sandbox_id):
        series = f'forkyard_sandbox_memory_bytes{{sandbox="{id[:8]}",state="used"}}'
        worker = region.worker_of(id)
        wait_for("its memory to be measured", lambda w=worker, s=series: region.samples(w).get(s))
    for node in region.nodes:
        status, text = page(region, node, "/metrics")
        promtool("check", "metrics", text=text)
        assert status == 200
        assert parent.sandbox_id not in text and child.sandbox_id not in text

        found = {}
        for series in region.samples(node):
            name, _, labels = series.partition("{")
            names = set(re.findall(r'(\w+)="', labels)) - {"le", "process"}
            found.setdefault(family(name), set()).update(names)
        role = node.partition("-")[0]
        whose = {"all", role, "pager" if role == "worker" else role}
        expected = {name: labels for name, (of, labels) in documented().items() if of in whose}
        if role == "gateway":
            del expected["forkyard_tls_handshakes_total"]
        if role == "control" and not region.metric(node, "forkyard_raft_leader"):
            # A control node has this metric only if it has been the leader.
            for table in (found, expected):
                table.pop("forkyard_raft_commit_duration_seconds", None)
        assert found == expected, node


def test_a_sandboxs_memory_is_shown_until_it_leaves_its_worker(region):
    sandbox = create()
    id = sandbox.sandbox_id
    worker = region.worker_of(id)

    def memory():
        return region.api("GET", f"/sandboxes/{id}/memory").raise_for_status().json()

    def has_series():
        return id[:8] in page(region, worker, "/metrics")[1]

    wait_for("its memory to be measured", lambda: memory()["sharedBytes"] and has_series())
    shown = memory()
    assert shown["usedBytes"] > shown["sharedBytes"] and shown["waiting"] is None
    [total] = [
        it["memory"]
        for it in region.api("GET", "/region").json()["workers"]
        if it["name"] == worker
    ]
    assert total["budgetBytes"] > total["usedBytes"] > total["sharedBytes"]

    sandbox.pause()
    assert memory()["usedBytes"] == 0
    wait_for("its series to end", lambda: not has_series())


def test_no_request_adds_a_label_of_its_choosing(region):
    def series_after_nonsense():
        word = secrets.token_hex(8)
        for method, path in [
            ("GET", f"/{word}"),
            ("GET", f"/sandboxes/{word}?{word}=1"),
            ("GET", f"/v1/{word}/{word}"),
            ("GET", f"/console/{word}"),
            ("PATCH", f"/v2/templates/{word}"),
            (f"X{word.upper()}", "/sandboxes"),
        ]:
            assert not region.api(method, path).is_server_error
        region.api("GET", f"/{word}", headers={"E2b-Sandbox-Id": word})
        series = {it for it in region.samples("gateway-1") if "requests_total" in it}
        assert word not in "".join(series).lower()
        return series

    first = series_after_nonsense()
    for label in ('method="other"', 'method="PATCH"', 'route="/sandboxes/{sandboxID}"'):
        assert label in "".join(first)
    assert series_after_nonsense() == first


def test_discovery_lists_every_node_to_a_key_that_opens_nothing_else(region):
    expected = {
        (node.partition("-")[0], node, config_of(region, node)["metrics_listen"])
        for node in region.nodes
    }
    url = region.env["E2B_API_URL"] + "/region/targets"

    def listed(key):
        answer = region.http.get(url, headers={"Authorization": f"Bearer {key}"})
        groups = answer.raise_for_status().json()
        return {(it["labels"]["role"], it["labels"]["node"], *it["targets"]) for it in groups}

    with new_team(region) as team:
        key = team.issue("monitor")
        wait_for("the gateway to announce itself", lambda: len(listed(key)) == len(expected))
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            listed(team.key)
        for path in ("/region", "/region/starts", "/region/keys", "/v2/sandboxes", "/team"):
            assert region.api("GET", path, headers={"X-API-KEY": key}).status_code == 403
        team.set_quotas(requestsPerSecond=1)
        assert [listed(key) for _ in range(5)] == [expected] * 5


def test_the_latest_starts_are_listed_with_their_phases(region):
    parent = create()
    fork(parent, "same-host")
    starts = region.api("GET", "/region/starts").raise_for_status().json()[-2:]
    kinds = [(start["kind"], start["placement"]) for start in starts]
    assert kinds == [("create", None), ("fork", "same-host")]
    for start in starts:
        assert 0 < start["waitMs"] + start["restoreMs"] + start["handshakeMs"] <= start["totalMs"]


def test_a_worker_whose_pager_stalls_is_alive_but_not_ready(region):
    for node in region.nodes:
        assert page(region, node, "/healthz") == (200, "alive\n")
        wait_for(f"{node} to be ready", lambda n=node: page(region, n, "/readyz")[0] == 200)
    pager = region.pager_of("worker-1").pid
    stop(pager)
    try:
        unready = (503, "not ready: its pager does not answer\n")
        assert page(region, "worker-1", "/readyz") == unready
        assert page(region, "worker-1", "/healthz")[0] == 200
    finally:
        os.kill(pager, signal.SIGCONT)
    wait_for("it to be ready again", lambda: region.metric("worker-1", "forkyard_ready"))
