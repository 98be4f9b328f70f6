"""The guests' image: on hosts that are not Debian, with a supplied kernel, and with no mirror."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from builds import start
from region import Region, template_cache, wait_for
from sandboxes import shell

OPTIONS = ["--workers=1", "--accelerator=tcg"]
CODENAME = subprocess.getoutput(". /etc/os-release; echo $VERSION_CODENAME")
# What each host says of itself, and the programs that it lacks.
HOSTS = {
    "ubuntu": ("ID=ubuntu\nID_LIKE=debian\nVERSION_CODENAME=noble\n", []),
    "fedora": (
        "ID=fedora\n",
        ["apt-get", "apt-cache", "apt-config", "dpkg", "dpkg-deb", "mmdebstrap"],
    ),
}


def mirror_of(codename):
    targets = ["apt-get", "indextargets", "--format=$(REPO_URI)", f"Codename: {codename}"]
    return subprocess.check_output([*targets, "Origin: Debian"], text=True).split()[0]


def disguised(binary, host, folder):
    """A program that runs `binary` on this machine made to look like `host`."""
    os_release, lacking = HOSTS[host]
    (folder / "os-release").write_text(os_release)
    (folder / "absent").touch()
    mounts = [(folder / "os-release", "/etc/os-release")]
    mounts += [(folder / "absent", f"/usr/bin/{name}") for name in lacking]
    script = "".join(f"mount --bind {source} {target} && " for source, target in mounts)
    program = folder / "forkyard"
    program.write_text(
        f"""#!/bin/sh\nexec unshare --mount sh -c '{script}exec "$@"' - {binary} "$@"\n"""
    )
    program.chmod(0o755)
    return program


def mirrors():
    return {
        "FORKYARD_DEBIAN_MIRROR": mirror_of(CODENAME),
        "FORKYARD_DEBIAN_SECURITY_MIRROR": mirror_of(f"{CODENAME}-security"),
        "FORKYARD_DEBIAN_SUITE": CODENAME,
    }


@pytest.mark.parametrize("host", HOSTS)
def test_base_builds_from_a_named_mirror_on_another_system(binary, scratch, host):
    env = mirrors() | {"FORKYARD_CACHE": str(scratch / "cache")}
    with Region(disguised(binary, host, scratch), scratch / "region", OPTIONS, env):
        facts = ". /etc/os-release; echo $ID $VERSION_CODENAME $(sudo id -u)"
        assert shell(start("base"), facts) == f"debian {CODENAME} 0"


def test_the_interpreter_gets_packages_for_the_guests_python_on_ubuntu(region, binary, scratch):
    env = os.environ | mirrors() | {"FORKYARD_CACHE": str(scratch / "cache")}
    build = [disguised(binary, "ubuntu", scratch), "template", "build", "code-interpreter"]
    subprocess.run(build, env=env, check=True)
    assert (
        shell(start("code-interpreter"), "python3 -c 'import numpy; print(numpy.add(1, 2))'") == "3"
    )


def newest_system():
    return max(template_cache().glob("base-*/systems/*"), key=os.path.getmtime)


def test_a_worker_adopts_its_sandboxes_with_no_image_and_a_new_kernel_replaces_base(
    binary, scratch
):
    with Region(binary, scratch / "region", OPTIONS) as region:
        old = start("base")
        shell(old, "echo kept >/dev/shm/note")

        # The worker's network reaches no mirror, and this one is a folder that is not there.
        nothing = {"mirror": f"file://{scratch}/absent"}
        with region.down("worker-1", template_cache=str(scratch / "empty"), image=nothing):
            pass
        assert shell(old, "cat /dev/shm/note") == "kept"
        assert shell(start("base"), "echo restored") == "restored"
        log = region.folder / "worker-1.log"
        wait_for("its complaint", lambda: "cannot build the guests' image" in log.read_text())

        # Debian's kernel with one more driver loaded stands for another kernel.
        shutil.copy(newest_system() / "kernel", scratch / "kernel")
        modules = Path(shutil.copytree(newest_system() / "modules", scratch / "modules"))
        [overlay] = modules.glob("init-*-overlay.ko")
        overlay.rename(modules / "99-overlay.ko")

        def has_overlay(sandbox):
            return "overlay" in shell(sandbox, "cat /proc/modules")

        with region.down("worker-1", image={"kernel": "../kernel", "modules": "../modules"}):
            pass
        wait_for("a new base", lambda: log.read_text().count("base template is ready") == 2, 300)
        assert has_overlay(start("base")) and not has_overlay(old)
        old.pause()
        assert shell(old.connect(), "cat /dev/shm/note") == "kept"
