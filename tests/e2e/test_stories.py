"""A sandbox's story, its team's events, and what both have used."""

import json
import select

import pytest
from e2b import CommandExitException, Sandbox

from region import wait_for
from sandboxes import PATIENCE_SECONDS, shell
from teams import new_team

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
# This output would clear an operator's screen.
HOSTILE = "printf 'from the guest \\033[2J\\n' >/dev/console"


def events_of(lines):
    return [line["event"] for line in lines if line["kind"] == "lifecycle"]


def first_events(team, count, headers):
    """The id and the line of each of the first `count` events in a team's stream."""
    url, found = team.region.env["E2B_API_URL"] + "/events", []
    with team.region.http.stream("GET", url, headers={"X-API-KEY": team.key} | headers) as answer:
        event = {}
        for name, _, value in (line.partition(": ") for line in answer.iter_lines()):
            event = event | {name: value} if name else {}
            if {"id", "data"} <= event.keys():
                found.append((event["id"], json.loads(event["data"])))
            if len(found) == count:
                return found
    raise AssertionError(f"the stream ended after {found}")


def test_a_story_outlives_its_sandbox_and_names_host_parent_and_request(
    region, command_line, garage
):
    with new_team(region) as team, new_team(region) as strangers:
        parent = Sandbox.create(api_key=team.key, request_timeout=PATIENCE_SECONDS)
        trace = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
        forked = team.api(
            "POST",
            f"/sandboxes/{parent.sandbox_id}/fork",
            headers=trace | {"Forkyard-Placement": "other-host"},
        )
        assert forked.headers["X-Request-Id"] == TRACE
        child = Sandbox.connect(forked.json()[0]["sandbox"]["sandboxID"], api_key=team.key)
        path = f"/sandboxes/{child.sandbox_id}"
        host = team.call("GET", path)["workerID"]
        for node in ["worker-1", "worker-2"]:
            assert TRACE in (region.folder / f"{node}.log").read_text(), node

        child.commands.run(HOSTILE, user="root")
        with pytest.raises(CommandExitException):
            shell(child, "sleep 1; exit 3")
        child.pause()
        asleep = team.call("GET", path + "/usage")
        assert asleep["vcpuSeconds"] > 1 and asleep["storedBytes"] > 0
        assert asleep["memoryMiBSeconds"] == pytest.approx(asleep["vcpuSeconds"] * 512, abs=1)
        child.kill()
        assert team.call("GET", path + "/usage") == asleep | {"storedBytes": 0}
        assert team.call("GET", "/usage")["vcpuSeconds"] > 2 * asleep["vcpuSeconds"]
        assert strangers.call("GET", "/usage")["vcpuSeconds"] == 0

        lines = team.call("GET", path + "/story")["lines"]
        assert events_of(lines) == ["forked", "ready", "pausing", "paused", "ended"]
        assert {(it["workerID"], it["parentID"]) for it in lines} == {(host, parent.sandbox_id)}
        assert [line["requestID"] for line in lines[:2]] == [TRACE, TRACE]
        assert "from the guest \x1b[2J" in [it["text"] for it in lines if it["kind"] == "console"]
        quiet, failed = (line for line in lines if line["kind"] == "command")
        assert (quiet["text"], quiet["exitCode"], failed["exitCode"]) == (HOSTILE, 0, 3)
        assert failed["durationMs"] >= 1000
        earlier = team.api("GET", path + "/story", params={"before": failed["at"]}).json()
        assert earlier["lines"] == lines[: lines.index(failed)]

        assert strangers.api("GET", path + "/story").status_code == 404
        assert "was not found" in command_line.refusal("story", child.sandbox_id)
        shown = command_line("story", "--all", child.sandbox_id)
        assert "\x1b" not in shown and "sleep 1; exit 3" in shown and "exit 3]" in shown
        assert all(f"host={host} parent={parent.sandbox_id}" in it for it in shown.splitlines())
        assert team.name in command_line("usage", "--all")

        told = first_events(team, 6, {"Last-Event-ID": "0"})
        assert {line["team"] for _, line in told} == {team.name}
        assert sorted(events_of(line for _, line in told[:3])) == ["branched", "created", "forked"]
        assert first_events(team, 1, {"Last-Event-ID": told[2][0]}) == [told[3]]

        # Control stores one chapter of the story, and the worker another.
        wait_for(
            "it to be stored", lambda: sum(child.sandbox_id in it for it in garage.stories()) > 1
        )


def test_the_command_line_follows_events_as_they_happen(region, command_line):
    sandbox = command_line("create")
    following = command_line.start("events", "--json")

    def has_told_of_a_snapshot():
        command_line("snapshot", "rm", command_line("snapshot", sandbox))
        return select.select([following.stdout], [], [], 1)[0]

    # The stream begins when it is opened, and nothing says when that is.
    wait_for("an event", has_told_of_a_snapshot)
    line = json.loads(following.stdout.readline())
    assert (line["event"], line["sandboxID"]) == ("snapshot", sandbox)
