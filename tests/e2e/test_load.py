"""`forkyard bench`, the load generator, against real sandboxes."""

import json
import signal

import pytest

from command_line import FAILED, CommandLine
from region import wait_for


@pytest.fixture
def cli(region, scratch):
    with CommandLine(region.binary, scratch) as cli:
        yield cli
        assert cli.json("ls") == []


def test_it_reports_each_request_that_the_region_served(cli, region, scratch):
    def served():
        names = [f"forkyard_{kind}_duration_seconds_count" for kind in ("create", "fork")]
        return [region.metric("gateway-1", name) for name in names]

    before = served()
    options = ["--rate=4", "--duration=3", "--parents=1", "--width=2", "--histograms=log"]
    report = cli.json("bench", *options, "--mix=Create=1, fork=1, exec=2")
    creates, children = (after - then for after, then in zip(served(), before, strict=True))
    assert (creates, children) == (
        report["create"]["succeeded"] + 1,
        report["fork"]["succeeded"] * 2,
    )
    for row in (report[kind] for kind in ("create", "fork", "exec")):
        assert (row["failed"], row["dropped"]) == (0, 0)
        assert not row["succeeded"] or 0 < row["latencyMs"]["p50"] <= row["latencyMs"]["max"]
    lines = [line for line in (scratch / "log").read_text().splitlines() if line[0] != "#"]
    assert [line.partition(",")[0] for line in lines] == ["Tag=create", "Tag=fork", "Tag=exec"]


def test_arrivals_do_not_wait_for_answers_and_failures_are_reported(cli):
    options = ["--rate=100", "--duration=1", "--parents=1", "--mix=exec", "--max-in-flight=2"]
    done = cli.attempt("bench", *options, "--json", "--", "sh", "-c", "sleep 2; exit 3")
    row = json.loads(done.stdout)["exec"]
    assert (done.returncode, row["succeeded"], row["failed"]) == (FAILED, 0, 2)
    assert 40 < row["dropped"] < 170 and row["firstError"] == "the command ended with code 3"


def test_an_interrupted_run_reports_and_leaves_no_sandbox(cli):
    running = cli.start("bench", "--duration=1h", "--parents=2")
    wait_for("its parents", lambda: len(cli.json("ls")) >= 2)
    running.send_signal(signal.SIGINT)
    assert running.communicate()[0].startswith("KIND") and running.returncode == 130


def test_a_bad_option_is_refused_before_any_load(cli):
    for option, cause in [("--rate=nan", "requests a second"), ("--mix=pause", "not create")]:
        assert cause in cli.attempt("bench", option).stderr
    assert "cannot write" in cli.refusal("bench", "--histograms=no/such/log")
    assert "was not found" in cli.refusal("bench", "--from=absent")
