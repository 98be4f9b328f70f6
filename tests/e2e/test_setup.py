"""`forkyard init` and `forkyard doctor`, with every fault really made, on loopback."""

import json
import os
import secrets
import socket
import ssl
import stat
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from paths import SUPPORT
from region import wait_for
from vmms import WITHOUT_KVM

NOBODY = 65534
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}


class Setup:
    def __init__(self, binary, scratch, garage):
        self.binary, self.scratch, self.garage = binary, scratch, garage
        # The ports are fixed, so each test has addresses of its own.
        network = f"127.{secrets.randbelow(200) + 20}.{secrets.randbelow(250)}"
        self.hosts = [f"{network}.{number}" for number in range(1, 5)]
        # The file is written as on Windows, with a byte-order mark and CRLF.
        lines = "".join(f'export {name}="{value}"\r\n' for name, value in garage.env.items())
        (scratch / "keys").write_text(f"\ufeff# The bucket\r\n\r\n{lines}")

    def run(self, *arguments, wrapper=(), env=None):
        env = {"PATH": os.environ["PATH"]} | NO_METADATA | (env or {})
        env["FORKYARD_CACHE"] = env.get("FORKYARD_CACHE", os.environ.get("FORKYARD_CACHE", ""))
        command = [*wrapper, self.binary, *arguments]
        done = subprocess.run(command, cwd=self.scratch, env=env, capture_output=True, text=True)
        assert "panicked" not in done.stderr
        return done

    def init(self, **changes):
        options = {"controls": ", ".join(self.hosts[:3]), "workers": "\n".join(self.hosts[2:])}
        options |= {"store": self.garage.store, "store_env": "keys", "accelerator": "tcg"} | changes
        given = (f"--{key.replace('_', '-')}={it}" for key, it in options.items() if it is not None)
        return self.run("init", *given)

    def folder(self, host, region="region"):
        return self.scratch / region / "hosts" / self.hosts[host]

    def doctor(self, config, *options, **how):
        """The findings that are not ok, as {(check, verdict): what was found and how to
        mend it}.
        """
        done = self.run("doctor", "--json", f"--config={config}", *options, **how)
        self.findings = json.loads(done.stdout)
        wrong = [it for it in self.findings if it["verdict"] != "ok"]
        assert all(it["mend"] for it in wrong)
        assert done.returncode == any(it["verdict"] == "fail" for it in wrong)
        return {(it["check"], it["verdict"]): f"{it['found']} {it['mend']}" for it in wrong}

    def failures(self, config, *options, **how):
        wrong = self.doctor(config, *options, **how).items()
        return {check: text for (check, verdict), text in wrong if verdict == "fail"}

    def start_control(self, host, stack):
        config = self.folder(host) / "control/config.toml"
        edit(config, "/var/lib/forkyard", f"{self.scratch}/{host}")
        command = ["setpriv", "--pdeathsig=KILL", self.binary, "control", "--config", config]
        node = stack.enter_context(subprocess.Popen(command, env=os.environ | self.garage.env))
        stack.callback(node.kill)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def blank(binary, scratch, garage):
    return Setup(binary, scratch, garage)


@pytest.fixture
def setup(blank):
    done = blank.init()
    assert done.returncode == 0 and all(host in done.stdout for host in blank.hosts), done.stderr
    return blank


def test_each_host_gets_its_own_files_and_no_others(setup):
    def files(host):
        return {str(it.relative_to(setup.folder(host))) for it in contents(setup.folder(host))}

    control = {"store.env", "control/config.toml", "control/ca.pem", "control/control.keys"}
    assert files(1) == control | {"control/control-2.pem"}
    worker = {f"worker/{it}" for it in ["config.toml", "ca.pem", "sealing.keys", "worker-1.pem"]}
    assert files(2) == control | {"control/control-3.pem"} | worker

    region = setup.scratch / "region"
    assert stat.S_IMODE(region.stat().st_mode) == 0o700
    assert all(it.stat().st_mode & 0o077 == 0 for it in (region / "hosts").rglob("*"))
    [key] = tomllib.loads((setup.folder(0) / "gateway/config.toml").read_text())["api_keys"]
    assert f"FORKYARD_API_KEY={key}\n" in (region / "env").read_text()
    assert (
        f"AWS_ACCESS_KEY_ID='{setup.garage.key}'\n" in (setup.folder(3) / "store.env").read_text()
    )


def test_the_gateway_serves_tls_that_env_trusts_and_plain_http_must_be_asked_for(blank):
    assert blank.init(dir="my region").returncode == 0
    script = '. "my region/env"; echo $E2B_API_URL; echo "$SSL_CERT_FILE"'
    printed = subprocess.check_output(["sh", "-c", script], cwd=blank.scratch, text=True)
    url, roots = printed.splitlines()
    assert url == f"https://{blank.hosts[0]}:7700"
    trust = ssl.create_default_context(cafile=roots)
    assert len(trust.get_ca_certs()) > 1, "the shell still trusts the public CAs"

    def answers():
        with suppress(httpx.ConnectError):
            return httpx.get(f"{url}/openapi.json", verify=trust, trust_env=False).is_success

    config = blank.folder(0, "my region") / "gateway/config.toml"
    with subprocess.Popen([blank.binary, "gateway", "--config", config]) as gateway:
        try:
            wait_for("the gateway", answers, 30)
        finally:
            gateway.kill()

    # This runs in a namespace with no device, where nothing can come or go.
    start = ["gateway", "--config", config]
    alone = ["unshare", "--net", "timeout", "5"]
    edit(config, f'listen = "{blank.hosts[0]}:7700"', 'listen = "0.0.0.0:7700"')
    edit(config, f"{blank.hosts[0]}:7707", "0.0.0.0:7707")
    edit(config, 'tls_certificate = "site.pem"', "plain_http = false")
    assert "set `plain_http = true`" in blank.run(*start, wrapper=alone).stderr
    edit(config, "plain_http = false", "plain_http = true")
    assert "the gateway is listening" in blank.run(*start, wrapper=alone).stderr


def test_init_replaces_nothing(setup):
    before = contents(setup.scratch)
    again = setup.init()
    assert again.returncode == 1 and "region is there already" in again.stderr
    assert contents(setup.scratch) == before


def test_a_refusal_of_init_says_why_and_leaves_nothing(blank):
    (blank.scratch / "empty").write_text("AWS_ACCESS_KEY_ID=\nAWS_SECRET_ACCESS_KEY=\n")
    (blank.scratch / "bare").write_text("A=b\nhunter2 and more\n")
    (blank.scratch / "dollar").write_text("A='$kept'\nB=hunter2$lost\n")
    before = sorted(blank.scratch.rglob("*"))
    for change, words in [
        ({"controls": "127.0.0.1 127.0.0.2"}, "list 1, 3, 5 or 7"),
        ({"workers": ""}, "--workers lists 0 hosts"),
        ({"workers": "127.0.0.1,127.0.0.1"}, "127.0.0.1 twice"),
        ({"workers": "127.0.0.1:7702"}, "no port"),
        ({"workers": "host.test"}, "not an IP address"),
        ({"gateways": "0.0.0.0"}, "not one host's"),
        ({"workers": "10.0.0.21"}, "10.0.0.21 cannot reach 127."),
        ({"store": "my-bucket"}, "s3://BUCKET"),
        ({"store_env": None}, "needs credentials"),
        ({"store_env": "missing"}, "missing"),
        ({"store_env": "empty"}, "AWS_ACCESS_KEY_ID is empty in empty"),
        ({"store_env": "bare"}, "variable 2 of bare"),
        ({"store_env": "dollar"}, "line 2 of dollar has a $"),
        ({"dir": "keys/region"}, "cannot make keys/region"),
    ]:
        refused = blank.init(**change)
        assert refused.returncode > 0 and words in refused.stderr, change
        assert "hunter2" not in refused.stderr and sorted(blank.scratch.rglob("*")) == before


def test_init_takes_an_earlier_regions_keys(setup):
    assert setup.init(dir="next", sealing_keys="region/certs/sealing.keys").returncode == 0
    for file in ["worker/sealing.keys", "control/control.keys"]:
        old, new = (setup.folder(2, region) / file for region in ["region", "next"])
        assert old.read_text() == new.read_text()
    refused = setup.init(dir="wrong", sealing_keys="region/certs/control.keys")
    assert refused.returncode == 1 and "64 hex digits" in refused.stderr


def test_doctor_before_and_after_the_nodes_start(setup):
    first, second = setup.folder(0), setup.folder(1)
    assert setup.failures(first) == {}
    assert "no node listens" in setup.doctor(second)["peers", "warn"]
    assert "not running" in setup.failures(second, "--ready")["listen"]

    with ExitStack() as stack:
        for host in range(3):
            setup.start_control(host, stack)
        wait_for("the node to be ready", lambda: setup.failures(second, "--ready") == {})
        peers = [it["found"] for it in setup.findings if it["check"] == "peers"]
        assert "is control-1" in peers[0] and "is control-3" in peers[1]

        gateway, keys = first / "gateway/config.toml", first / "gateway/sealing.keys"
        right = keys.read_text()
        keys.write_text("07" * 32)
        assert "lacks the region's key" in setup.failures(gateway)["sealing"]
        keys.write_text(right)

        edit(gateway, f"{setup.hosts[2]}:7701", f"{setup.hosts[2]}:7708")
        assert "7708" in setup.doctor(gateway)["peers", "warn"]
        edit(gateway, ":7707", ":7708")
        assert "change `metrics_listen`" in setup.failures(gateway)["listen"]

        assert setup.init(dir="other").returncode == 0
        stranger = setup.folder(0, "other") / "gateway/config.toml"
        assert "another CA" in setup.failures(stranger)["peers"]


def test_doctor_on_a_nodes_own_files(setup):
    gateway = setup.folder(0) / "gateway"
    config, certs = gateway / "config.toml", setup.scratch / "region/certs"
    setup.run("certs", f"--dir={certs}", "renew", "gateway-1", "--days=3")
    (gateway / "gateway-1.pem").write_bytes((certs / "gateway-1.pem").read_bytes())
    assert "certs renew" in setup.doctor(config)["certificate", "warn"]

    (gateway / "gateway-1.pem").write_bytes((certs / "worker-1.pem").read_bytes())
    (gateway / "sealing.keys").unlink()
    edit(config, 'token_secret = "', 'token_secret = "short" # ')
    edit(setup.folder(0) / "store.env", setup.garage.secret, "0" * 64)
    with socket.create_server((setup.hosts[0], 7700)):
        failed = setup.failures(config)
    assert failed.keys() == {"certificate", "sealing", "config", "listen", "store"}
    assert "that of worker:worker-1" in failed["certificate"] and "token_secret" in failed["config"]
    assert "change `listen`" in failed["listen"] and "store.env" in failed["store"]

    edit(config, "api_keys", "apikeys")
    edit(setup.folder(0) / "store.env", "AWS_ACCESS", "export AWS_ACCESS")
    failed = setup.failures(config)
    assert "`apikeys`" in failed["config"] and "systemd skips" in failed["credentials"]
    (setup.folder(0) / "store.env").write_text("A='b' # for production\n")
    assert "line 1" in setup.failures(config)["credentials"]
    (setup.folder(0) / "store.env").write_text("")
    assert "this shell" in setup.doctor(config, env=setup.garage.env)["credentials", "warn"]


def test_doctor_on_a_clock_that_is_not_the_stores(blank):
    class AnHourAhead(BaseHTTPRequestHandler):
        def date_time_string(self, timestamp=None):
            return super().date_time_string(time.time() + 3600)

        def do_HEAD(self):
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), AnHourAhead) as store:
        threading.Thread(target=store.serve_forever, args=[0.05], daemon=True).start()
        blank.init(store=blank.garage.url(store.server_port))
        failed = blank.failures(blank.folder(1))
        store.shutdown()
    assert "s behind the store's" in failed["clock"] and "timesyncd" in failed["clock"]


def test_doctor_on_a_workers_host(setup):
    worker = setup.folder(3)
    wrong = setup.doctor(worker, wrapper=["prlimit", "--nofile=1000"])
    assert all(verdict == "warn" for _, verdict in wrong)
    assert "1000 files" in wrong["limits", "warn"] and "tcg" in wrong["accelerator", "warn"]

    no_userfaultfd = [sys.executable, SUPPORT / "without_userfaultfd.py"]
    assert setup.failures(worker, wrapper=no_userfaultfd).keys() == {"userfaultfd"}

    hide = "mount -t tmpfs none /dev/net; mount -t tmpfs -r none /sys/fs/cgroup"
    hide += "; mount --bind /dev/null /dev/fuse; mount -o remount,bind,nodev /dev/fuse"
    bare = ["unshare", "--mount", "sh", "-ec", f'{hide}; PATH=/none exec "$@"', "sh"]
    failed = setup.failures(worker, wrapper=bare)
    assert failed.keys() == {"fuse", "network", "cgroups", "vmm"}
    assert "modprobe fuse" in failed["fuse"] and "install qemu-system-x86" in failed["vmm"]

    no_cache = {"FORKYARD_CACHE": str(setup.scratch / "keys")}
    assert setup.failures(worker, env=no_cache).keys() == {"image"}


def test_doctor_with_no_config_checks_the_host_and_needs_root(blank):
    # This runs with no network, in case this machine has a region's configs.
    done = blank.run("doctor", wrapper=["unshare", "--net", *WITHOUT_KVM], env={"PATH": "/usr/bin"})
    assert "ok    userfaultfd" in done.stdout and "store" not in done.stdout
    assert done.returncode == 1 and ", 1 failed" in done.stdout and "KVM does not" in done.stdout

    with blank.binary.open("rb") as program:
        command = [f"/proc/self/fd/{program.fileno()}", "doctor"]
        drop = ["unshare", "--net", f"--setuid={NOBODY}"]
        done = subprocess.run([*drop, *command], pass_fds=[program.fileno()], capture_output=True)
    assert done.returncode == 1 and b"To mend: Run this with sudo" in done.stdout


def test_a_value_that_a_node_refuses_is_named_with_its_file(setup):
    for host, role, old, new, words in [
        (
            1,
            "control",
            "peers = [",
            "compact_every = 0\npeers = [",
            "`compact_every` is 0; use 1 or more",
        ),
        (2, "control", '7701" }', '" }', "an entry of `peers`"),
        (0, "gateway", '# domain = "', 'domain = "https://', "`domain` is"),
        (3, "worker", "# cpu_baseline", "base_vcpus = 0 #", "`base_vcpus` is 0; use 1 to"),
        (2, "worker", ":7701", "", "in `controls`"),
    ]:
        config = setup.folder(host) / role / "config.toml"
        edit(config, old, new)
        refused = setup.run(role, "--config", config)
        assert refused.returncode == 1 and str(config) in refused.stderr and words in refused.stderr
