"""Images of other kinds, and builds and volumes that meet trouble."""

import gzip
import os
import signal
import subprocess

import pytest
from e2b import BuildException, Sandbox, Template, Volume, wait_for_file

from builds import build, build_by_cli, start
from images import BUSYBOX, PASSWORD, USER, Image, busybox_layer, entry, tar
from region import Region, inherit_sealing_keys, wait_for
from sandboxes import fork, shell

LOGIN = {"username": USER, "password": PASSWORD}


def test_debian_from_a_registry_takes_a_dockerfile(region, registry, command_line, scratch):
    codename = subprocess.getoutput(". /etc/os-release; echo $VERSION_CODENAME")
    targets = ["apt-get", "indextargets", "--format=$(REPO_URI)", f"Codename: {codename}"]
    mirror = subprocess.check_output([*targets, "Origin: Debian"], text=True).split()[0]
    layer = subprocess.check_output(["mmdebstrap", "--variant=apt", codename, "-", mirror])
    image = Image(layer, Env=["PATH=/opt/bin:/usr/sbin:/usr/bin"], WorkingDir="/work")
    (scratch / "context").mkdir()
    (scratch / "context/more.tgz").write_bytes(gzip.compress(tar(entry("lib/added", b"x"))))
    (scratch / "context/Dockerfile").write_text(
        f"FROM {registry.push('debian', image)}\n"
        "RUN useradd --uid 1000 --create-home app && dpkg --audit && pwd >/built-in\n"
        "ADD more.tgz /\n"
        "USER app\n"
    )
    login = {"env": os.environ | {"FORKYARD_REGISTRY_PASSWORD": PASSWORD}}
    build_by_cli(command_line, "debian", "context", f"--username={USER}", **login)
    child = fork(start("debian"), "other-host")
    facts = "echo $(id -un) $(id -u user) $(cat /built-in /usr/lib/added) ${PATH%%:*} $0"
    assert shell(child, facts) == "app 1001 /work x /opt/bin /bin/bash"


@pytest.mark.parametrize("kind", ["oci", "docker"])
def test_an_archive_of_an_image_with_no_shell_boots(region, command_line, scratch, kind):
    image = Image(tar(entry("app/busybox", BUSYBOX.read_bytes(), mode=0o755)), User="77")
    packed = image.oci_archive() if kind == "oci" else gzip.compress(image.docker_archive())
    (scratch / "image").write_bytes(packed)
    build_by_cli(command_line, "bare", "--archive=image", "--disk-mib=5000")
    sandbox = start("bare")
    assert shell(sandbox, "/app/busybox id -u") == "77"
    assert sandbox.files.read("/etc/passwd").startswith("root:")
    (scratch / "image").write_bytes(packed[:5000])
    assert "cannot read an image" in command_line.refusal(
        "template", "build", "a", "--archive=image"
    )


def test_a_layer_that_is_damaged_or_reaches_outside_is_refused(region, registry):
    damaged = Image(busybox_layer())
    name = registry.push("damaged", damaged)
    # This changes the gzip header's timestamp, which only the digest covers.
    with registry.file_of(damaged.layers[0]).open("r+b") as stored:
        stored.seek(4)
        stored.write(b"!")
    with pytest.raises(BuildException, match=r"layer 1: .*[Dd]igest"):
        build(Template().from_image(name, **LOGIN), "refused")
    name = registry.push("outside", Image(tar(entry("../../etc/cron.d/x"))))
    with pytest.raises(BuildException, match=r"\.\./\.\./etc/cron.d/x: its name has `\.\.`"):
        build(Template().from_image(name, **LOGIN), "refused")


def test_logs_stream_and_a_start_command_is_inherited_but_never_runs_twice(region):
    server = "echo started >>/tmp/starts; touch /dev/shm/up; exec sleep infinity"
    slow = Template().from_base_image().run_cmd("echo early; until [ -e go ]; do sleep 1; done")
    info = Template.build_in_background(
        slow.set_start_cmd(server, wait_for_file("/dev/shm/up")), "server"
    )
    wait_for("its first line", lambda: "early" in Template.get_build_status(info).logs)
    [builder] = region.api("GET", "/v2/sandboxes").json()
    assert builder["metadata"] == {"forkyard.build": info.build_id}
    Sandbox.connect(builder["sandboxID"]).files.write("go", "")
    wait_for("its end", lambda: Template.get_build_status(info).status == "ready")

    child = Template().from_template("server").run_cmd("! pgrep sleep")
    build(child, "derived", min_free_disk_mb=6000)
    facts = "echo $(cat /tmp/starts) $(pgrep -c sleep) $(df -m --output=avail / | tail -1)"
    started, running, free_mib = shell(start("derived"), facts).split()
    assert (started, running) == ("started", "1") and int(free_mib) > 6000
    failing = Template().from_base_image().set_start_cmd("echo no port; exit 9", "false")
    with pytest.raises(BuildException, match="the start command ended: exit status 9"):
        build(failing, "server")


def test_an_open_file_survives_its_workers_restart_and_a_fork(region):
    volume = Volume.create("data")
    sandbox = start("base", volume_mounts={"/data": volume})
    script = "exec 3>>/data/log; echo before >&3; until [ -e go ]; do sleep 1; done; hostname >&3"
    command = sandbox.commands.run(script, background=True, timeout=0)
    wait_for("its first line", lambda: volume.exists("log") and volume.read_file("log"))
    command.disconnect()
    with region.down(region.worker_of(sandbox.sandbox_id)):
        pass
    both = [sandbox, fork(sandbox, "other-host")]
    for it in both:
        shell(it, "touch go")
    expected = sorted(["before", *(it.sandbox_id for it in both)])
    wait_for("both lines", lambda: sorted(volume.read_file("log").split()) == expected)


def test_a_backup_has_templates_and_volumes_and_a_lost_gateway_fails_its_build(binary, scratch):
    options = ["--workers=1", "--accelerator=tcg", f"--store={scratch / 'store'}"]
    with Region(binary, scratch / "first", options) as first:
        Volume.create("data").write_file("kept", "in the backup")
        build(Template().from_base_image().run_cmd("echo built >note"), "noted")
        info = Template.build_in_background(
            Template().from_base_image().run_cmd("sleep 999"), "noted"
        )
        wait_for("its sandbox", lambda: first.api("GET", "/v2/sandboxes").json())
        backup = first.api("POST", "/region/backups").raise_for_status().json()
        os.kill(first.nodes["gateway-1"]["pid"], signal.SIGKILL)
    inherit_sealing_keys(scratch / "first/certs", scratch / "second")
    with Region(binary, scratch / "second", options) as second:
        restore = {"clusterID": backup["clusterID"]}
        second.api("POST", "/region/restore", json=restore).raise_for_status()
        sandbox = start("noted", volume_mounts={"/data": "data"})
        assert shell(sandbox, "cat note /data/kept") == "built\nin the backup"
        reason = wait_for("the build to lapse", lambda: Template.get_build_status(info).reason)
        assert "the gateway that ran it was lost" in reason.message
