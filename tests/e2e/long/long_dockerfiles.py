"""Builds give what E2B's or Docker's would."""

import gzip
import os

from e2b import Template

from builds import build, build_by_cli, start
from images import PASSWORD, USER, Image, busybox_layer, entry, tar
from sandboxes import shell


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def test_the_sdks_steps_give_away_no_privilege_and_no_folder(region, scratch):
    write(scratch / "tree", dict.fromkeys(["etc/app/conf", "usr/bin/app", "tmp/seed"], ""))
    recipe = Template(file_context_path=scratch).from_base_image().copy("tree", "/")
    build(recipe.set_user("app"), "unprivileged")
    sandbox = start("unprivileged")
    assert shell(sandbox, "id -un; sudo -n id -u 2>/dev/null; true") == "app"
    assert sandbox.commands.run("sudo -n id -u", user="user").stdout == "0\n"
    owners = shell(sandbox, "stat -c %U:%a /etc /usr/bin /tmp /etc/app").split()
    assert owners == ["root:755", "root:755", "root:1777", "user:755"]


PARENT = """FROM {image}
ADD --chown=12:34 *.tar.gz /opt/
ARG BUILDARCH
RUN echo "$SHELL_OF $BUILDARCH $HTTP_PROXY $http_proxy" >/facts
ARG DIR=argument
RUN echo "$DIR" >>/facts
CMD ["parent"]
"""
CHILD = """FROM parent
COPY ${DIR}/ /child
RUN echo "$SHELL_OF" >>/facts
CMD ["child"]
"""


def test_a_dockerfile_inherits_from_its_image_and_passes_that_on(
    region, registry, command_line, scratch
):
    image = Image(
        busybox_layer(),
        tar(entry("set-up", b'#!/bin/sh\necho "set up $1" >/started\n', mode=0o755)),
        Env=["DIR=app"],
        Entrypoint=["/set-up"],
        Shell=["env", "SHELL_OF=image", "sh", "-c"],
        OnBuild=["COPY ${DIR}/ /srv", "RUN echo trigger >>/triggers"],
    )
    context = scratch / "context"
    write(context, {f"{name}.tar.gz": gzip.compress(tar(entry(name))) for name in "ab"})
    write(context, {"app/main": "", ".env": "PASSWORD=1"})
    write(context, {"Dockerfile": PARENT.format(image=registry.push("inherited", image))})

    def build_parent(proxy):
        login = {"env": os.environ | {"FORKYARD_REGISTRY_PASSWORD": PASSWORD}}
        options = [f"--username={USER}", f"--build-arg=HTTP_PROXY={proxy}"]
        return build_by_cli(command_line, "parent", context, *options, **login)

    build_parent("proxy")
    facts = "echo $(ls -A /srv) $(stat -c %n=%u:%g /opt/*) $(cat /started /facts) [$HTTP_PROXY]"
    expected = "main /opt/a=12:34 /opt/b=12:34 set up parent image amd64 proxy proxy argument []"
    assert shell(start("parent"), facts) == expected

    write(context, {"Dockerfile.child": CHILD})
    child = ["child", context, f"--file={context}/Dockerfile.child"]
    build_by_cli(command_line, *child)
    facts = "echo $(ls -A /child) $(cat /started /triggers) $(tail -1 /facts)"
    assert shell(start("child"), facts) == "main set up child trigger image"

    # With nothing changed but the proxy, nothing is started or pulled.
    made = region.metric("gateway-1", "forkyard_create_duration_seconds_count")
    build_parent("another")
    build_by_cli(command_line, *child)
    assert region.metric("gateway-1", "forkyard_create_duration_seconds_count") == made
    assert registry.pulls("inherited") == 1
