"""Templates from a registry's image, from a Dockerfile, and from one another."""

import os
import tarfile

import httpx
import pytest
from e2b import BuildException, SandboxException, Template, wait_for_port

from builds import build, build_by_cli, start
from images import PASSWORD, USER, Image, busybox_layer, entry, link, tar
from region import MIB
from sandboxes import fork, shell
from teams import new_team

LOGIN = {"username": USER, "password": PASSWORD}


def test_an_image_from_a_registry_becomes_a_warm_template_that_forks_across_hosts(
    region, registry, scratch
):
    lower = tar(*(entry(name, b"old") for name in ["gone", "opaque/old", "kept/old"]))
    noted = {"SCHILY.xattr.user.note": "here"}
    upper = tar(
        entry(".wh.gone"),
        entry("opaque/.wh..wh..opq"),
        entry("opaque/new", b"new", mode=0o4750, uid=12, gid=34, pax_headers=noted),
        link("kept/hard", "opaque/new", tarfile.LNKTYPE),
        link("escape", "../../../../.."),
        entry("escape/opt/tool", b"#!/bin/sh\necho tool\n", mode=0o755),
    )
    image = Image(busybox_layer(), lower, upper, Env=["PATH=/opt:/bin", "FROM_IMAGE=yes"])
    name = registry.push("team/app", image)
    (scratch / "page.txt").write_text("served")

    def recipe(last):
        return (
            Template(file_context_path=scratch)
            .from_image(name, **LOGIN)
            .set_envs({"DERIVED": "$FROM_IMAGE!"})
            .set_workdir("/srv/site")
            .copy("page.txt", ".")
            .run_cmd("echo first-ran; cat /proc/sys/kernel/random/uuid >first")
            .run_cmd(last)
            .set_start_cmd("httpd -f -p 8000", wait_for_port(8000))
        )

    log = build(recipe("echo one >last"), "app", memory_mb=384, cpu_count=2)
    assert "first-ran" in log and "cached" not in log
    parent = start("app", envs={"OWN": "1"})
    facts = "echo $(id -un) $PWD $DERIVED $OWN $(tool) $(nproc) $(ls /gone /opaque /kept 2>&1)"
    assert shell(parent, facts) == (
        "user /srv/site yes! 1 tool 2 ls: /gone: No such file or directory"
        " /kept: hard old /opaque: new"
    )
    assert shell(parent, "stat -c '%a %u %g %h' /kept/hard") == "4750 12 34 2"
    assert int(shell(parent, "df -m / | awk 'END { print $4 }'")) > 15_000
    assert shell(parent, "hostname -i") == "127.0.1.1"
    info, first = parent.get_info(), parent.files.read("/srv/site/first")
    assert (info.template_id, info.memory_mb) == ("app", 384)

    child = fork(parent, "other-host")
    assert region.worker_of(child.sandbox_id) != region.worker_of(parent.sandbox_id)
    host = {"Host": child.get_host(8000)}
    assert httpx.get(region.env["E2B_API_URL"] + "/page.txt", headers=host).text == "served"

    # No step runs, so no sandbox is made.
    made = region.metric("gateway-1", "forkyard_create_duration_seconds_count")
    assert build(recipe("echo one >last"), "app", memory_mb=384, cpu_count=2).count("cached") == 7
    assert region.metric("gateway-1", "forkyard_create_duration_seconds_count") == made > 0
    assert registry.pulls("team/app") == 1

    with pytest.raises(BuildException, match=r"step 5 \(RUN echo why; exit 3\) failed: exit st"):
        build(recipe("echo why; exit 3"), "app", memory_mb=384, cpu_count=2)
    [failed, *_] = Template.list_builds("app").next_items()
    status = region.api("GET", f"/templates/app/builds/{failed.build_id}/status").json()
    assert status["reason"]["step"] == "5" and status["logs"].count("cached") == 5
    assert "why" in status["logs"] and "first-ran" not in status["logs"]
    assert shell(start("app"), "cat first last") == first + "one"


def test_what_a_registry_refuses_or_has_damaged_fails_the_build_and_says_why(region, registry):
    def failure(name, **login):
        with pytest.raises(BuildException) as raised:
            build(Template().from_image(name, **login), "refused")
        return str(raised.value)

    name = registry.push("app", Image(tar(entry("a"))))
    assert "Not authorized" in failure(name, username=USER, password="wrong")
    assert "manifest unknown" in failure(name + ":absent", **LOGIN)
    assert "linux/arm64" in failure(registry.push("arm", Image(architecture="arm64")), **LOGIN)
    assert not Template.exists("refused")
    with pytest.raises(SandboxException, match="a ready build of template refused"):
        start("refused")


DOCKERFILE = """# As people write them.
arg PARENT=base
from ${PARENT}
ARG GREETING=hello
env TOOL_HOME=/opt/tool \\
    # The image's own PATH stays.
    PATH="/opt/tool:$PATH"
workdir $TOOL_HOME
copy --chown=user . ./
run echo "$GREETING from $(id -un)" >greeting \\
 && mkdir /run/tool && (sleep 1000 &)
"""


def test_a_dockerfile_builds_and_a_derived_template_stores_only_its_difference(
    region, command_line, scratch
):
    cli, context = command_line, scratch / "context"
    context.mkdir()
    (context / "Dockerfile").write_text(DOCKERFILE, newline="\r\n")
    (context / ".dockerignore").write_text("*.secret\nDocker*\n.docker*\n", newline="\r\n")
    (context / "key.secret").write_text("no")
    (context / "data").write_bytes(os.urandom(24 * MIB))
    with new_team(region) as team, new_team(region) as other:
        as_team = {"env": os.environ | {"FORKYARD_API_KEY": team.key}}
        build_by_cli(cli, "tool:v1", context, "--build-arg=GREETING=hi", **as_team)
        sandbox = start("tool:v1", api_key=team.key)
        facts = "echo $(ls -A) $(cat greeting) $(stat -c %U data) ${PATH%%:*} [$GREETING] /run/t*"
        assert shell(sandbox, facts) == "data greeting hi from root user /opt/tool [] /run/tool"
        assert shell(sandbox, "pgrep -c sleep || true") == "0"
        sandbox.kill()

        before = team.call("GET", "/team")["usage"]["storedBytes"]
        derived = Template().from_template("tool:v1").run_cmd("echo more >>greeting")
        with pytest.raises(BuildException, match="exit status 1"):
            build(derived, "derived", api_key=team.key)
        derived = Template().from_template("tool:v1").run_cmd("echo more >>greeting", user="root")
        build(derived, "derived", tags=["default", "v2"], api_key=team.key)
        added = team.call("GET", "/team")["usage"]["storedBytes"] - before
        print(f"the parent stores {before} bytes, and the derived template {added} more")
        assert before > 24 * MIB and 0 < added < 8 * MIB

        Template.assign_tags("derived:v2", "stable", api_key=team.key)
        Template.remove_tags("derived", ["v2"], api_key=team.key)
        tags = Template.get_tags("derived", api_key=team.key)
        assert [it.tag for it in tags] == ["default", "stable"]
        assert Template.delete("tool", api_key=team.key)
        cli("template", "prune", **as_team)
        [listed] = Template.list(api_key=team.key).next_items()
        assert (listed.names, listed.memory_mb) == (["derived"], 512)
        assert Template.get_info("derived", api_key=team.key).default_build.disk_size_mb == 4096

        assert not Template.exists("derived", api_key=other.key)
        assert "operator" in cli.refusal("template", "share", "derived", **as_team)
        cli("template", "share", "derived", f"--api-key={team.issue('operator')}")
        theirs = start("derived:stable", api_key=other.key)
        assert shell(theirs, "cat greeting; stat -c %s data") == f"hi from root\nmore\n{24 * MIB}"
        assert not Template.delete("derived", api_key=other.key)

    (context / "Dockerfile").write_text("FROM base\n\nONBUILD RUN true\n")
    assert "Dockerfile, line 3: ONBUILD" in cli.refusal("template", "build", "tool", context)
