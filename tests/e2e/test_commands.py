"""Commands, terminals, files and hooks, through the E2B SDK."""

import io
import json
import os
import socket

import httpx
import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FilesystemEventType,
    NotEnoughSpaceException,
    PtySize,
    TimeoutException,
)

from region import MIB, wait_for
from sandboxes import PATIENCE_SECONDS, create, fork, shell

# This server leaves its shell's session, as daemons do.
SERVER = "setsid git daemon --listen=127.0.0.1 --port=9418"


@pytest.fixture(scope="module")
def sandbox(shared_region):
    """A sandbox that the tests share, until the first test that uses `region` kills it."""
    shared_region.point_sdk_here()
    with create() as sandbox:
        yield sandbox


def start(sandbox, command, **options):
    return sandbox.commands.run(command, background=True, timeout=PATIENCE_SECONDS, **options)


def failure(sandbox, command) -> CommandExitException:
    with pytest.raises(CommandExitException) as failed:
        shell(sandbox, command)
    assert shell(sandbox, "echo next") == "next"
    return failed.value


def ask_agent(sandbox, path) -> httpx.Response:
    url, headers = os.environ["E2B_SANDBOX_URL"] + path, sandbox.connection_config.sandbox_headers
    answer = httpx.get(url, headers=headers, trust_env=False, timeout=PATIENCE_SECONDS)
    return answer.raise_for_status()


def log_of(sandbox):
    lines = map(json.loads, ask_agent(sandbox, "/logs").text.splitlines())
    return [(line["stream"], line["text"]) for line in lines]


def open_by_hand(sandbox, request_line, headers, body=b"") -> socket.socket:
    gateway = httpx.URL(os.environ["E2B_SANDBOX_URL"])
    headers = sandbox.connection_config.sandbox_headers | headers | {"Content-Length": len(body)}
    rows = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    line = socket.create_connection((gateway.host, gateway.port), PATIENCE_SECONDS)
    line.sendall(f"{request_line} HTTP/1.1\r\nHost: gateway\r\n{rows}\r\n".encode() + body)
    return line


def read_head(line: socket.socket) -> bytes:
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += line.recv(1) or pytest.fail(f"the answer ends at {head}")
    return head


def test_a_long_output_is_exact(sandbox):
    is_exact = shell(sandbox, "seq 1 5000000") == "\n".join(map(str, range(1, 5_000_001)))
    assert is_exact


def test_a_client_that_leaves_or_never_reads_holds_nobody_up(sandbox):
    flood = start(sandbox, "yes")
    flood.disconnect()
    message = json.dumps({"process": {"pid": flood.pid}}).encode()
    frame = b"\0" + len(message).to_bytes(4) + message
    kind = {"Content-Type": "application/connect+json"}
    with open_by_hand(sandbox, "POST /process.Process/Connect", kind, frame) as stalled:
        assert read_head(stalled).startswith(b"HTTP/1.1 200")
        reader = sandbox.commands.connect(flood.pid, timeout=PATIENCE_SECONDS, retain_output=False)
        received = 0
        for stdout, _, _ in reader:
            if (received := received + len(stdout)) > 32 * MIB:
                break
        reader.disconnect()
        peak_kib = shell(sandbox, "awk '/VmHWM/ { print $2 }' /proc/1/status")
    assert received > 32 * MIB and int(peak_kib) << 10 < 24 * MIB
    assert flood.kill()


def test_a_command_returns_while_its_background_child_lives_on(sandbox):
    said, pid = shell(sandbox, "sleep 600 & echo hi $!").split()
    assert said == "hi" and shell(sandbox, f"ps -o comm= {pid} && kill {pid}") == "sleep"


def test_a_kill_or_a_timeout_ends_the_whole_tree_and_frees_its_port(sandbox):
    def ports():
        return [row["port"] for row in ask_agent(sandbox, "/ports").json()]

    command = start(sandbox, f"({SERVER} &); sleep 600")
    assert wait_for("the server", ports) == [9418]
    assert command.kill() and ports() == []

    command = sandbox.commands.run(f"({SERVER} &); sleep 600", background=True, timeout=2)
    with pytest.raises(TimeoutException):
        command.wait()
    wait_for("the tree to end", lambda: sandbox.commands.list() == [])
    assert ports() == [] and shell(sandbox, "pgrep -c 'git|sleep' || true") == "0"


def test_a_tunnel_carries_any_protocol(sandbox):
    server = start(sandbox, f"git init -q --bare /tmp/r && {SERVER} --export-all & wait")
    wait_for("the server", lambda: ask_agent(sandbox, "/ports").json())
    upgrade = {"Connection": "upgrade", "Upgrade": "forkyard-tunnel"}
    with open_by_hand(sandbox, "GET /tunnel?port=9418", upgrade) as tunnel:
        assert read_head(tunnel).startswith(b"HTTP/1.1 101")
        request = b"git-upload-pack /tmp/r\0host=x\0\0version=2\0"
        tunnel.sendall(b"%04x" % (len(request) + 4) + request)
        tunnel.shutdown(socket.SHUT_WR)
        assert tunnel.makefile("rb").read().startswith(b"000eversion 2\n")
    server.kill()


def test_using_up_the_disk_fails_that_command_alone(sandbox):
    assert "No space left" in failure(sandbox, "sudo fallocate -l 100G /hog").stderr
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("more", bytes(20 * MIB), request_timeout=PATIENCE_SECONDS)
    sandbox.files.remove("/hog")
    sandbox.files.write("more", "room")


def test_using_up_the_processor_leaves_room_for_the_next_command(sandbox):
    hog = start(sandbox, "for n in {1..32}; do (while :; do :; done) & done; echo spinning; wait")
    next(iter(hog))
    assert shell(sandbox, "echo next") == "next"
    assert ask_agent(sandbox, "/metrics").json()["cpu_used_pct"] > 90
    assert hog.kill()


def test_stdin_reattach_and_signals(sandbox):
    command = start(sandbox, "cat", stdin=True)
    command.disconnect()
    assert [process.pid for process in sandbox.commands.list()] == [command.pid]
    again = sandbox.commands.connect(command.pid, timeout=PATIENCE_SECONDS)
    sandbox.commands.send_stdin(command.pid, "one ")
    sandbox.commands.stream_input(command.pid, ["two ", b"three"])
    sandbox.commands.close_stdin(command.pid)
    assert again.wait().stdout == "one two three"

    killed = start(sandbox, "sleep 600")
    assert killed.kill() and not killed.kill()
    with pytest.raises(CommandExitException) as ended:
        killed.wait()
    assert ended.value.exit_code == -1


def test_users(sandbox):
    shell(sandbox, "sudo useradd --create-home ann")
    for user, home in [(None, "/home/user"), ("root", "/root"), ("ann", "/home/ann")]:
        said = sandbox.commands.run("echo $(whoami) $PWD", user=user).stdout.split()
        assert said == [user or "user", home]
    assert sandbox.files.get_info(sandbox.files.write("f", "", user="ann").path).owner == "ann"
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")


def test_a_terminal_is_resized_interrupted_and_reattached(sandbox):
    first = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE_SECONDS)
    first.disconnect()
    terminal, screen = sandbox.pty.connect(first.pid, timeout=PATIENCE_SECONDS), b""
    sandbox.pty.resize(first.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(first.pid, b"sh -c 'stty size; exec sleep 600'\n")
    events = iter(terminal)
    while b"50 132" not in screen:
        screen += next(events)[2]
    sandbox.pty.send_stdin(first.pid, b"\x03")
    sandbox.pty.send_stdin(first.pid, b"exit\n")
    with pytest.raises(CommandExitException) as ended:
        terminal.wait()
    assert ended.value.exit_code == 130


def test_files_are_watched_compressed_and_labelled(sandbox):
    sandbox.files.make_dir("watched")
    watcher, seen = sandbox.files.watch_dir("watched", recursive=True), set()
    contents = os.urandom(1000) * 1000
    sandbox.files.make_dir("watched/in")
    sandbox.files.write("watched/in/f", io.BytesIO(contents), gzip=True, metadata={"k": "v"})
    assert sandbox.files.rename("watched/in/f", "watched/g").metadata == {"k": "v"}
    assert sandbox.files.read("watched/g", format="bytes", gzip=True) == contents
    sandbox.files.remove("watched/g")

    def has_seen_the_last():
        seen.update((event.type, event.name) for event in watcher.get_new_events())
        return (FilesystemEventType.REMOVE, "g") in seen

    wait_for("the events", has_seen_the_last)
    assert {(FilesystemEventType.CREATE, "in"), (FilesystemEventType.RENAME, "in/f")} <= seen
    watcher.stop()


def test_git(sandbox):
    git = sandbox.git
    git.init("repo", initial_branch="main")
    sandbox.files.write("repo/a", "one")
    git.add("repo", all=True)
    git.commit("repo", "First", author_name="Ann", author_email="ann@example.com")
    git.clone("/home/user/repo", "copy")
    sandbox.files.write("copy/a", "two")
    status = git.status("copy")
    assert (status.current_branch, [file.name for file in status.file_status]) == ("main", ["a"])


def test_hooks_run_in_each_child_before_it_is_ready(region):
    parent = create()
    assert log_of(parent) == []
    folder = "/etc/forkyard/after-fork.d"
    parent.files.write(f"{folder}/1-fails", "#!/bin/sh\necho oops >&2; exit 3", user="root")
    slow = "#!/bin/sh\nsleep 1; echo $E2B_SANDBOX_ID >>/home/user/lineage"
    parent.files.write(f"{folder}/2-slow", slow, user="root")
    shell(parent, f"sudo chmod +x {folder}/*")
    child = fork(parent, "same-host")
    assert child.files.read("lineage").split() == [child.sandbox_id]
    assert log_of(child)[:3] == [
        ("start", f"{folder}/1-fails"),
        ("stderr", "oops\n"),
        ("end", "exit status 3"),
    ]
    assert not parent.files.exists("lineage")


def test_an_undone_command_does_not_run_again(region):
    sandbox = create()
    path = f"/sandboxes/{sandbox.sandbox_id}"
    region.api("PUT", f"{path}/checkpoints", json={"keep": 2}).raise_for_status()
    shell(sandbox, "echo kept >>notes")
    script = "echo undone >>notes; echo written; sleep 600"
    command = start(sandbox, script)
    events = iter(command)
    next(events)
    assert region.api("POST", f"{path}/undo").raise_for_status().json()["undone"] == script
    with pytest.raises(Exception, match="rolled back"):
        next(events)
    assert sandbox.commands.list() == [] and shell(sandbox, "cat notes") == "kept"
    assert script not in [text for _, text in log_of(sandbox)]
