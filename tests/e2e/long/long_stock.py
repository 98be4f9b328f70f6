"""The stock templates that take minutes to build."""

import json
import subprocess
import tarfile

from websockets.sync.client import connect

from builds import build_by_cli, start
from images import Image, busybox_layer
from region import template_cache
from sandboxes import fork, shell


def test_postgres_accepts_connections_at_once_and_a_fork_is_a_branch(region, command_line, scratch):
    build_by_cli(command_line, "postgres-16")
    # The template's own client runs on the host too.
    for layer in template_cache().glob("base-*/stock/*/layer.tar"):
        with tarfile.open(layer) as archive:
            if archive.next().name == "opt/postgres":
                subprocess.run(["tar", "-xf", layer, "-C", scratch], check=True)

    def psql(sandbox, query):
        forwarder = command_line.start("port-forward", "--json", sandbox.sandbox_id, "0:5432")
        url = f"postgresql://postgres@{json.loads(forwarder.stdout.readline())['address']}"
        command = [scratch / "opt/postgres/bin/psql", "-qtAX", url, "-c", query]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    trunk = start("postgres-16")
    assert psql(trunk, "show server_version").startswith("16.")
    psql(trunk, "create table t as select generate_series(1, 1000) n")
    branch = fork(trunk, "other-host")
    psql(branch, "delete from t where n > 10")
    assert [psql(it, "select count(*) from t") for it in (trunk, branch)] == ["1000", "10"]

    # A boot from its disk alone starts the server again.
    path = f"/sandboxes/{branch.sandbox_id}/pause"
    region.api("POST", path, json={"memory": False}).raise_for_status()
    assert psql(branch.connect(request_timeout=300), "select count(*) from t") == "10"


def test_a_fork_of_the_browser_keeps_its_open_page(region, command_line):
    build_by_cli(command_line, "browser")

    def evaluate(sandbox, expression):
        host = sandbox.get_host(9222)
        listing = region.env["E2B_API_URL"] + "/json/list"
        token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
        assert region.http.get(listing, headers={"Host": host}).status_code == 401
        pages = region.http.get(listing, headers={"Host": host} | token)
        [url] = [it["webSocketDebuggerUrl"] for it in pages.json() if it["type"] == "page"]
        assert url.startswith(f"ws://{host}/")
        port = int(host.partition(":")[2])
        how = {"address": ("127.0.0.1", port), "additional_headers": token, "proxy": None}
        with connect(url, open_timeout=120, **how) as page:
            call = {"id": 1, "method": "Runtime.evaluate", "params": {"expression": expression}}
            page.send(json.dumps(call))
            return json.loads(page.recv(300))["result"]["result"]["value"]

    parent = start("browser")
    evaluate(parent, "document.body.innerHTML = '<input>'; window.count = 41")
    evaluate(parent, "document.querySelector('input').value = 'typed'")
    child = fork(parent, "other-host")
    assert evaluate(child, "document.querySelector('input').value + ++count") == "typed42"
    assert evaluate(parent, "count") == 41


def test_the_agent_has_its_tools_systemd_and_a_docker_that_survives_a_fork(region, command_line):
    build_by_cli(command_line, "agent")
    parent = start("agent")
    tools = """echo 'int main() { return 0; }' | gcc -x c - && ./a.out && git init -q repo &&
        node -p '1 + 1' && python3 -m pip --version >/dev/null && cat /proc/1/comm"""
    assert shell(parent, tools) == "2\nsystemd"
    assert shell(parent, "systemctl is-system-running --wait") == "running"
    parent.files.write("image.tar", Image(busybox_layer()).docker_archive())
    image = shell(parent, "docker load -qi image.tar").split()[-1]
    shell(parent, f"docker run -d --name web -p 8000:80 {image} /bin/httpd -f -h /etc")
    child = fork(parent, "other-host")
    assert shell(child, "curl -s localhost:8000/passwd").startswith("root:")
    assert shell(child, "docker exec web /bin/echo inside") == "inside"
