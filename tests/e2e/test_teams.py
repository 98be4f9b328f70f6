"""Keys, quotas, the audit log and secrets, as operators and the SDK use them."""

import os
import secrets

import pytest
from e2b import (
    AuthenticationException,
    BuildException,
    RateLimitException,
    Sandbox,
    Secret,
    SecretException,
    SecretNotFoundException,
    Template,
)

from builds import build
from command_line import CommandLine
from garage import BUCKET
from region import wait_for
from sandboxes import shell
from stored import contents
from teams import new_team


def test_an_operator_makes_a_team_whose_keys_expire_and_are_revoked(region, scratch):
    cli = CommandLine(region.binary, scratch)
    cli("team", "create", "Lab", "--vcpus=2", "--stored-mib=1024")
    assert "exists" in cli.refusal("team", "create", "lab")
    quotas = cli.json("team", "set", "lab", "--vcpus=none", "--sandboxes=3")["quotas"]
    assert (quotas["vcpus"], quotas["sandboxes"], quotas["storedBytes"]) == (None, 3, 1 << 30)
    brief = cli("key", "issue", "lab", "--ttl=1s")
    issued = cli.json("key", "issue", "lab", "--scope=write,Audit", "--label=ci")
    as_lab = {"env": os.environ | {"FORKYARD_API_KEY": issued["key"]}}

    parent = cli("create", **as_lab)
    child = cli("fork", parent, "--no-egress", **as_lab)
    assert not Sandbox.get_info(child, api_key=issued["key"]).allow_internet_access
    assert "2 of 3" in cli("team", "show", **as_lab)
    assert "`operator`" in cli.refusal("key", "issue", "lab", **as_lab)
    assert "2 sandboxes" in cli.refusal("team", "rm", "lab")
    cli("kill", parent, child, **as_lab)
    assert f"into 1: {child}" in cli("audit", **as_lab)

    cli("key", "revoke", issued["keyID"])
    assert "revoked" in cli.refusal("ls", **as_lab)
    assert "revoked" in cli("key", "ls", "lab") and issued["key"] not in cli("key", "ls", "--json")
    expired = {"X-API-KEY": brief}
    wait_for(
        "the key to expire", lambda: "expired" in region.api("GET", "/team", headers=expired).text
    )

    events = [(it["keyID"], it["action"]) for it in reversed(cli.json("audit", "--team=lab"))]
    setting_up = ["team.create", "team.set_quotas", "key.issue", "key.issue"]
    using = ["sandbox.create", "sandbox.fork", "sandbox.kill", "sandbox.kill"]
    assert events == [
        *(("config-1", action) for action in setting_up),
        *((issued["keyID"], action) for action in using),
        ("config-1", "key.revoke"),
    ]
    log = (region.folder / "gateway-1.log").read_text()
    assert f"key={issued['keyID']} method=POST path=/region/teams/lab/keys allowed=false" in log
    cli("team", "rm", "lab")
    assert cli.json("audit", "--all", "-n1")[0]["action"] == "team.delete"
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key=brief)


def test_revoking_a_key_ends_every_token_that_it_fetched_and_no_other(region):
    with new_team(region) as team:
        keys = f"/region/teams/{team.name}/keys"
        leaked = region.api("POST", keys, json={"scopes": ["write"]}).raise_for_status().json()
        theirs = Sandbox.create(api_key=leaked["key"])
        ours = Sandbox.connect(theirs.sandbox_id, api_key=team.key)
        volume = f"/volumes/{team.call('POST', '/volumes', name='data')['volumeID']}"
        team.call("POST", "/v3/templates", name="app")

        def fetched_by(key, sandbox):
            headers = {"X-API-KEY": key}
            token = team.api("GET", volume, headers=headers).json()["token"]
            link = team.api("GET", "/templates/app/files/abc", headers=headers).json()["url"]
            folder = volume.replace("/volumes", "/volumecontent") + "/dir?path=/"
            return lambda: [
                region.http.get(sandbox.download_url("/etc/hosts")).status_code,
                region.api("GET", folder, headers={"Authorization": f"Bearer {token}"}).status_code,
                region.http.put(link, content=bytes(1024)).status_code,
            ]

        ended, kept = fetched_by(leaked["key"], theirs), fetched_by(team.key, ours)
        assert ended() == [200] * 3
        command = theirs.commands.run("sleep 600", background=True, timeout=0)
        region.api("DELETE", f"/region/keys/{leaked['keyID']}").raise_for_status()
        with pytest.raises(Exception, match="has been revoked"):
            command.wait()
        with pytest.raises(AuthenticationException, match="has been revoked"):
            theirs.files.read("/etc/hosts")
        assert (ended(), kept()) == ([401] * 3, [200] * 3)
        assert shell(ours, "pgrep -c sleep") == "1"


def test_a_read_key_follows_a_build_and_its_sandboxes_without_any_command(region):
    with new_team(region) as team:
        with pytest.raises(BuildException, match="hush"):
            recipe = Template().from_template("base").run_cmd("echo hush; false")
            build(recipe, "app", api_key=team.key)
        [failed] = team.call("GET", "/templates/app/builds")
        made = team.call("POST", "/sandboxes", checkpoints=1)["sandboxID"]
        shell(Sandbox.connect(made, api_key=team.key), "echo hush")

        reader = {"X-API-KEY": team.issue("read")}
        status = f"/templates/app/builds/{failed['buildID']}/status"
        for path in (status, f"/sandboxes/{made}/checkpoints"):
            assert "hush" in team.api("GET", path).text
            assert "hush" not in team.api("GET", path, headers=reader).raise_for_status().text
        assert team.api("GET", status, headers=reader).json()["status"] == "error"
        for path in ("/v2/templates", "/templates/app/builds", "/tree", "/v1/sandboxes"):
            headers = reader | {"Authorization": f"Bearer {reader['X-API-KEY']}"}
            assert "hush" not in team.api("GET", path, headers=headers).raise_for_status().text


def test_each_quota_answers_429_and_ends_nothing(region):
    with new_team(region) as team:
        sandbox = Sandbox.create(api_key=team.key)
        path = f"/sandboxes/{sandbox.sandbox_id}"
        team.call("POST", path + "/snapshots")
        usage = team.call("GET", "/team")["usage"]
        assert 0 < usage["storedBytes"] < 256 << 20
        for quota, route, words in [
            ("sandboxes", "/v2/sandboxes", "1 sandboxes"),
            ("vcpus", path + "/fork", "1 vCPUs"),
            ("memoryMB", "/sandboxes", "512 MiB"),
            ("snapshots", path + "/snapshots", "1 snapshots"),
            ("storedBytes", path + "/snapshots", "stored bytes"),
        ]:
            team.set_quotas(**{quota: usage[quota]})
            refusal = team.api("POST", route)
            assert refusal.status_code == 429 and words in refusal.text, refusal.text
        with pytest.raises(RateLimitException, match="stored bytes"):
            Sandbox.create(api_key=team.key)
        assert team.call("GET", "/team")["usage"] == usage

        team.set_quotas(requestsPerSecond=1)
        bearer = {"Authorization": f"Bearer {team.key}"}
        for route in ["/team", "/v1/sandboxes"]:

            def refused(route=route):
                answer = team.api("GET", route, headers=bearer)
                return answer.status_code == 429 and answer

            assert wait_for("a request to be too fast", refused).headers["Retry-After"] == "1"
        assert shell(sandbox, "echo on") == "on"


def test_the_sdk_manages_secrets_and_never_reads_one(region):
    with new_team(region) as team:
        key = {"api_key": team.key}
        named = Secret.create("OpenAI-key", "first\r\n", {"env": "test"}, **key)
        hidden = Secret.create("hidden", "second", randomized_placeholder=True, **key)
        assert (named.name, named.version, named.metadata) == ("openai-key", 1, {"env": "test"})
        assert Secret.fill(named) == Secret.fill("openai-key")
        assert Secret.fill(hidden).startswith("${e2b.secrets.v2.")
        updated = Secret.update(hidden.secret_id, "third", **key)
        assert (updated.version, updated.placeholder) == (2, None)
        assert Secret.get_info("hidden", **key).placeholder == hidden.placeholder
        assert Secret.get_info("hidden", include_placeholder=False, **key).placeholder is None
        pages = Secret.list(limit=1, **key)
        assert [pages.next_items()[0].name for _ in range(2)] == ["hidden", "openai-key"]
        assert not pages.has_next

        for name, value, words in [
            ("openai-key", "x", "exists already"),
            ("sec_a", "x", "another name"),
            ("a b", "x", "secret name"),
            ("a", "x\ny", "line break"),
            ("a", "x" * 8193, "8192 bytes"),
        ]:
            with pytest.raises(SecretException, match=words):
                Secret.create(name, value, **key)
        assert Secret.destroy("openai-key", **key) and not Secret.destroy("openai-key", **key)
        with pytest.raises(SecretNotFoundException):
            Secret.update("openai-key", "x", **key)


def test_no_value_is_plain_in_control_the_logs_a_backup_or_the_store(region, garage):
    secret, newer, header, later, variable, childs, label, command = (
        secrets.token_hex(16) for _ in range(8)
    )
    stored_before = set(garage.objects())
    with new_team(region) as team:
        made = Secret.create("token", secret, randomized_placeholder=True, api_key=team.key)

        def network(value):
            headers = {"X-Plain": value, "Authorization": f"Bearer {made.placeholder}"}
            return {"rules": {"api.test": [{"transform": {"headers": headers}}]}}

        options = {
            "envs": {"A": variable},
            "metadata": {"label": label},
            "network": network(header),
        }
        sandbox = Sandbox.create(api_key=team.key, idempotency_key="once", **options)
        again = Sandbox.create(api_key=team.key, idempotency_key="once", **options)
        assert again.sandbox_id == sandbox.sandbox_id
        sandbox.update_network(network(later))
        Secret.update("token", newer, api_key=team.key)
        path = f"/sandboxes/{sandbox.sandbox_id}"
        [child] = team.call("POST", path + "/fork", children=[{"envVars": {"B": childs}}])
        child = Sandbox.connect(child["sandbox"]["sandboxID"], api_key=team.key)
        assert shell(child, "echo $A $B") == f"{variable} {childs}"
        team.api("PUT", path + "/checkpoints", json={"keep": 1}).raise_for_status()
        shell(sandbox, f"true {command}")
        assert command in team.api("GET", path + "/checkpoints").text
        sandbox.pause()
        assert "api.test" in sandbox.connect().get_info().network["rules"]
        [key] = region.api("GET", "/region/sealing").json()
        assert key["place"] == 1 and key["values"] >= 9

        backup = region.api("POST", "/region/backups").raise_for_status().json()["backupID"]
        stored = {}
        for name in set(garage.objects()) - stored_before:
            if "/backups/" in name or "/manifests/" in name or "/layers/" in name:
                stored[name] = contents(
                    region.folder,
                    name,
                    garage.s3.get_object(Bucket=BUCKET, Key=name)["Body"].read(),
                )
        region.api("DELETE", f"/region/backups/{backup}").raise_for_status()
        asked = [path, path + "/story", "/v2/sandboxes", "/audit"]
        answers = "".join(team.api("GET", it).text for it in asked)

    def read(files):
        return b"".join(file.read_bytes() for file in files if file.is_file())

    places = {f"control-{n}": read(region.folder.glob(f"control-{n}/**/*")) for n in (1, 2, 3)}
    assert [place for place, data in places.items() if command.encode() in data] == []
    places["the backup"] = b"".join(data for name, data in stored.items() if backup in name)
    places["the answers"] = answers.encode()
    # Metadata is not sealed, so finding it shows that the search would find the rest.
    assert [place for place, data in places.items() if label.encode() not in data] == []
    places["the logs"] = read(region.folder.glob("*.log"))
    outside = [secret, newer, header, later, made.placeholder, team.key]
    for place, data in places.items():
        assert [it for it in [*outside, variable, childs] if it.encode() in data] == [], place
    # A guest is given its variables, so they are in its stored memory.
    assert any(variable.encode() in data for data in stored.values())
    for name, data in stored.items():
        assert [it for it in outside if it.encode() in data] == [], name
