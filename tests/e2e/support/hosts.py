"""Runs the files of `cluster-configs/` on a network of their own, a namespace for each host."""

import base64
import ctypes
import json
import os
import re
import secrets
import ssl
import subprocess
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from paths import CHECKOUT
from region import START_SECONDS, wait_for

EXAMPLES = CHECKOUT / "cluster-configs"
# The test's own address on that network.
HERE = "10.0.0.1"
CLONE_NEWNET = 0x40000000


def ip(commands, host=None):
    enter = ["nsenter", f"--net=/proc/{host.pid}/ns/net"] if host else []
    subprocess.run([*enter, "ip", "-batch", "-"], input=commands + "\n", text=True, check=True)


@contextmanager
def private_network():
    """Moves this thread, and so all that it starts, to a new namespace with a bridge.

    Do not use the SDK inside: its threads are elsewhere, or would stay here for good.
    """
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as home:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            # Left to itself, a bridge has the address of one of its ports, and loses it with that.
            ip("link add lan address 02:00:00:00:00:01 type bridge")
            ip(f"link set lo up\nlink set lan up\naddress add {HERE}/24 dev lan")
            yield
        finally:
            assert libc.setns(home.fileno(), CLONE_NEWNET) == 0


class Hosts(ExitStack):
    """The hosts of one example region. Use it inside `private_network`. As a context, it ends all
    that it has started.
    """

    def __init__(self, binary, folder, example, garage=None):
        super().__init__()
        self.binary = binary
        self.folder = folder
        self.garage = garage
        self.files = {file.stem: file.read_text() for file in (EXAMPLES / example).glob("*.toml")}
        self.key = f"e2b_{secrets.token_hex(20)}"
        self.hosts = {}
        self.nodes = {}
        url = f"http://{self.listen('gateway')}"
        trust = folder / "certs/ca.pem"
        self._certs("add", "gateway")
        if "tls_certificate" in tomllib.loads(self.files["gateway"]):
            self._certs("site", self.listen("gateway").partition(":")[0])
            url = url.replace("http", "https")
        self.env = {"FORKYARD_URL": url, "FORKYARD_API_KEY": self.key, "no_proxy": "*"}
        self.env["SSL_CERT_FILE"] = str(trust)
        self.env["FORKYARD_SEALING_KEYS"] = str(trust.with_name("sealing.keys"))
        headers = {"X-API-KEY": self.key}
        verify = ssl.create_default_context(cafile=trust)
        client = httpx.Client(
            base_url=url, headers=headers, verify=verify, trust_env=False, timeout=300
        )
        self.http = self.enter_context(client)
        self.callback(self._print_logs)

    def _certs(self, *words):
        subprocess.run([self.binary, "certs", *words], cwd=self.folder, check=True)

    def listen(self, node):
        return tomllib.loads(self.files[node])["listen"]

    def log(self, node):
        return (self.folder / f"{node}.log").read_text()

    def _print_logs(self):
        for node in self.nodes:
            print(*self.log(node).splitlines()[-25:], sep="\n")

    def _filled_in(self, node):
        """Only the secrets, folders, accelerator and store's server differ from the example."""
        text = self.files[node].replace("api_keys = []", f'api_keys = ["{self.key}"]')
        text = text.replace('token_secret = ""', f'token_secret = "{secrets.token_hex(32)}"')
        text = re.sub(r"/var/lib/forkyard/(control|worker)", f"{self.folder}/{node}", text)
        text = text.replace("/var/lib/forkyard", str(self.folder))
        if node.startswith("worker"):
            text = f'accelerator = "tcg"\n{text}'
        if self.garage:
            server = f"?endpoint=http://{HERE}:{self.garage.port}&region=garage"
            text = re.sub(r'"(s3://.*)"', rf'"\1{server}"', text)
        return text

    def _spawn(self, *command, **options):
        command = ["setpriv", "--pdeathsig=KILL", *command]
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def _host(self, node):
        if node not in self.hosts:
            script = "echo; exec sleep infinity"
            host = self._spawn("unshare", "--net", "sh", "-c", script, stdout=subprocess.PIPE)
            host.stdout.readline()
            ip(f"link add {node} type veth peer name eth0 netns {host.pid}")
            ip(f"link set {node} master lan up")
            address = self.listen(node).partition(":")[0]
            ip(f"link set lo up\naddress add {address}/24 dev eth0\nlink set eth0 up", host)
            self.hosts[node] = host
        return self.hosts[node]

    def start(self, node):
        config = self.folder / f"{node}.toml"
        role = node.partition("-")[0]
        config.write_text(self._filled_in(node))
        name = Path(tomllib.loads(self.files[node])["node_certificate"]).stem
        self._certs("add", name)
        command = [self.binary, role, "--config", config]
        if role == "worker":
            # Without a PID namespace, the worker's pager and VMMs would outlive it.
            command = ["unshare", "--pid", "--kill-child", "--mount-proc", *command]
        if not self.listen(node).startswith("127."):
            command = ["nsenter", f"--net=/proc/{self._host(node).pid}/ns/net", *command]
        env = os.environ | (self.garage.env if self.garage else {})
        with (self.folder / f"{node}.log").open("a") as log:
            self.nodes[node] = self._spawn(*command, env=env, stdout=log, stderr=log)

    @contextmanager
    def cut_off(self, node):
        ip(f"link set {node} nomaster")
        try:
            yield
        finally:
            ip(f"link set {node} master lan")

    def first_sandbox(self):
        def created():
            assert all(node.poll() is None for node in self.nodes.values())
            try:
                answer = self.http.post("/sandboxes", json={"templateID": "base", "timeout": 1800})
            except httpx.ConnectError:
                return None
            return answer.is_success and answer.json()["sandboxID"]

        return wait_for("the region to run a sandbox", created, START_SECONDS)

    def shell(self, sandbox):
        """Returns a function that runs commands. Like an SDK, it has fetched its token already."""
        token = self.http.get(f"/sandboxes/{sandbox}").raise_for_status().json()["envdAccessToken"]
        headers = {"E2b-Sandbox-Id": sandbox, "X-Access-Token": token}
        headers["Content-Type"] = "application/connect+json"

        def run(script):
            start = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).encode()
            body = len(start).to_bytes(5) + start
            events = self.http.post("/process.Process/Start", headers=headers, content=body)
            output = re.findall(rb'"stdout":"(.*?)"', events.raise_for_status().content)
            return b"".join(map(base64.b64decode, output)).decode().strip()

        return run

    def status(self):
        return self.http.get("/region").raise_for_status().json()

    def wait_until_agreed(self):
        """The status, once there is a leader and every control node has the same catalog."""

        def agreed():
            status = self.status()
            digests = {(node["digestIndex"], node["digest"]) for node in status["controls"]}
            return status["leader"] and len(digests) == 1 and status

        return wait_for("the control nodes to agree", agreed)
