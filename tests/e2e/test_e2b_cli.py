"""The routes that only E2B's command line calls, asked as it asks them."""

import json
from datetime import datetime

from builds import start
from sandboxes import shell
from teams import new_team


def test_a_key_lists_its_team_and_its_templates(region):
    with new_team(region) as team:
        bearer = {"Authorization": f"Bearer {team.key}"}
        [own] = region.http.get(region.env["E2B_API_URL"] + "/teams", headers=bearer).json()
        assert own == {
            "teamID": team.name,
            "name": team.name,
            "apiKey": team.key,
            "isDefault": True,
        }
        team.call("POST", "/v3/templates", name="listed")
        listed = team.call("GET", f"/templates?teamID={team.name}")
        assert listed == team.call("GET", "/v2/templates") and listed[0]["aliases"] == ["listed"]
        assert "teamID is not that of the key" in team.api("GET", "/templates?teamID=other").text


def test_a_sandboxs_logs_are_read_from_a_time_and_do_not_wake_it(region):
    sandbox = start("base")
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    shell(sandbox, "echo first")
    last = region.api("GET", path).json()["logs"][-1]["timestamp"]
    after = round(datetime.fromisoformat(last).timestamp() * 1000) + 1
    shell(sandbox, "echo second")

    answer = region.api("GET", f"{path}?start={after}&limit=2").json()
    lines = [json.loads(it["line"]) for it in answer["logs"]]
    assert [(it["level"], it["stream"], it["message"]) for it in lines] == [
        ("info", "start", "echo second"),
        ("info", "stdout", "second\n"),
    ]
    assert [it["message"] for it in answer["logEntries"]] == ["echo second", "second\n"]
    sandbox.pause()
    assert region.api("GET", path).json() == {"logs": [], "logEntries": []}
    assert sandbox.get_info().state == "paused"
