"""The command line, against real sandboxes."""

import json
import os
import re
import signal
import socket
import subprocess
import termios

import pytest

from command_line import FAILED, CommandLine
from region import wait_for

# This server answers only once its client has stopped sending.
REVERSER = """
import os, socket
server = socket.create_server(("127.0.0.1", 7000))
if os.fork():
    os._exit(0)
while True:
    with server.accept()[0] as client:
        client.sendall(client.makefile("rb").read()[::-1])
"""


@pytest.fixture
def cli(region, scratch):
    with CommandLine(region.binary, scratch) as cli:
        yield cli


@pytest.fixture
def sandbox(cli):
    return cli("create", "--timeout", "30m")


def test_commands_files_and_logs(cli, sandbox, scratch):
    (scratch / "note").write_text("from the host")
    cli("cp", "note", f"{sandbox}:")
    assert cli.attempt("exec", sandbox, "sh", "-c", "echo x >>note; exit 7").returncode == 7
    cli("cp", f"{sandbox}:note", "back")
    assert (scratch / "back").read_text() == "from the hostx\n"
    assert cli("exec", "-i", sandbox, "tac", input="a\nb\n") == "b\na"
    assert cli.attempt("exec", sandbox, "no-such-program").returncode == 127
    assert cli.attempt("exec", sandbox, "sh", "-c", "kill -TERM $$").returncode == 143
    assert cli.attempt("exec", "--timeout=200ms", sandbox, "sleep", "600").returncode == 124
    assert "--sideways" in cli.refusal("exec", "--sideways", sandbox, "true")

    cli("exec", sandbox, "printf", r"\033[2Jwiped\n")
    logs = cli("logs", sandbox)
    assert "$ sh -c 'echo x >>note; exit 7'" in logs and "= exit status 7" in logs
    assert r"| \u{1b}[2Jwiped" in logs and "\x1b" not in logs
    following = cli.start("logs", "--follow", "--json", sandbox)
    assert json.loads(following.stdout.readline())["stream"] == "start"
    cli("exec", sandbox, "echo", "later")
    assert any(json.loads(line)["text"] == "later\n" for line in following.stdout)
    cli("kill", sandbox)
    assert following.wait() == FAILED and "was killed" in following.stderr.read()
    assert "was not found" in cli.refusal("exec", sandbox, "true")


def test_a_shell_has_a_terminal_and_gives_it_back_however_it_ends(cli, region):
    sandbox = cli("create", "--timeout", "59")
    detail = f"/sandboxes/{sandbox}"
    first_end = region.api("GET", detail).json()["endAt"]

    def opened():
        shell = cli.on_terminal("shell", sandbox)
        shell.expect("$ ")
        assert not shell.is_as_it_was()
        return shell

    shell = opened()
    wait_for("more time", lambda: region.api("GET", detail).json()["endAt"] > first_end)
    shell.type("stty size\r")
    shell.expect("30 100")
    termios.tcsetwinsize(shell.fd, (41, 132))
    shell.type("until stty size | grep ^41; do :; done; sh -c 'echo $((6 * 7)); exec cat'\r")
    shell.expect("132")
    shell.expect("42")
    shell.type("\x03")
    shell.expect("$ ")
    shell.type("exit 3\r")
    assert shell.exit_code() == 3

    shell = opened()
    shell.type("\r~.")
    assert shell.exit_code() == 129
    shell = opened()
    shell.process.terminate()
    assert shell.exit_code() == 143
    assert cli.attempt("exec", sandbox, "pgrep", "-x", "bash").stdout == ""

    shell = cli.on_terminal("shell", sandbox, "sh", "-c", r"printf '\033[?25l'; cat")
    shell.expect("\x1b[?25l")
    cli("kill", sandbox)
    assert shell.exit_code() == FAILED
    shell.expect("\x1b[?25h")
    shell.expect("was killed")
    assert "exec -i" in cli.refusal("shell", sandbox)


def test_port_forward_carries_raw_bytes_and_a_half_close(cli, sandbox):
    cli("exec", sandbox, "python3", "-S", "-c", REVERSER)
    forwarder = cli.start("port-forward", "--json", sandbox, "0:7000", "0:7001")
    addresses = [json.loads(forwarder.stdout.readline())["address"] for _ in range(2)]
    assert all(address.startswith("127.0.0.1:") for address in addresses)
    served, closed = (("127.0.0.1", int(address.partition(":")[2])) for address in addresses)

    with pytest.raises(ConnectionResetError), socket.create_connection(closed) as client:
        client.recv(1)
    assert "7001" in forwarder.stderr.readline()
    message = os.urandom(1 << 20)
    with socket.create_connection(served) as client:
        client.sendall(message)
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == message[::-1]
    assert "0:7000 takes any" in cli.refusal("port-forward", sandbox, f"{served[1]}:7000")


def test_going_back_and_pausing(cli):
    sandbox = cli("create", "--timeout=30m", "--checkpoints=2", "--retention=2h")
    cli.sh(sandbox, "echo one >note; echo one >/dev/shm/memory")
    snapshot = cli("snapshot", sandbox, "--name", "cli-one", "--ttl", "1h")
    [listed] = cli.json("snapshot", "ls", sandbox)
    assert listed["snapshotID"] == snapshot and listed["expiresAt"]
    assert re.search(rf"cli-one\S* +{sandbox} +everything", cli("snapshot", "ls"))

    cli.sh(sandbox, "echo two >note")
    cli("exec", sandbox, "rm", "note")
    assert len(cli.json("checkpoints", sandbox)) == 2
    assert cli("checkpoints", sandbox).endswith("rm note")
    assert cli("undo", sandbox) == "Undid: rm note"
    assert cli("cp", f"{sandbox}:note", "-") == "two"
    cli("checkpoints", sandbox, "--keep", "0")
    cli("rollback", sandbox, "cli-one")
    assert cli.sh(sandbox, "cat note") == "one"
    assert "no checkpoint" in cli.refusal("undo", sandbox)

    cli("pause", sandbox)
    assert cli("ls", "-q", "--state", "paused") == sandbox
    assert re.search(r"paused .* (1h 59m|2h)", cli("ls"))
    assert "paused already" in cli.attempt("pause", sandbox).stderr
    assert "paused" in cli.refusal("exec", sandbox, "true")
    cli("resume", sandbox)
    assert cli.sh(sandbox, "cat /dev/shm/memory") == "one"

    cli("pause", "--disk-only", sandbox)
    booting = cli.on_terminal("resume", sandbox)
    assert booting.exit_code() == 0
    booting.expect("Resuming")
    assert cli.sh(sandbox, "cat note; ls /dev/shm") == "one"

    copy = cli("create", "cli-one", "--pause-on-timeout", "--wake")
    cli("pause", copy)
    assert cli.sh(copy, "cat /dev/shm/memory") == "one"
    assert "was not found" in cli.refusal("snapshot", "rm", "no-such-snapshot", "cli-one")
    assert cli("snapshot", "ls", "-q", sandbox) == ""


def test_forks_their_tree_and_its_end(cli, sandbox, scratch):
    first = json.dumps({"envVars": {"N": "é"}, "metadata": {"a": "\x1b[2J"}}, ensure_ascii=False)
    (scratch / "children").write_text(
        first + '\n\n{"env": {"N": 1}}\n', "utf-8-sig", newline="\r\n"
    )
    lines = cli("fork", sandbox, "--children", "children", "--json").splitlines()
    born = {line["index"]: line["sandbox"]["sandboxID"] for line in map(json.loads, lines)}
    assert [cli.sh(born[index], "echo $N") for index in (0, 1)] == ["é", "1"]
    assert r"a=\u{1b}[2J" in cli("ls")
    assert "line 2" in cli.refusal("fork", sandbox, "--children", "-", input='{}\n{"evn": {}}')

    snapshot = cli("snapshot", born[0])
    grandchild = cli("fork", "--snapshot", snapshot)
    cli("kill", born[0])
    tree = cli("tree", sandbox)
    assert re.search(rf"^{sandbox} +running +worker-\d", tree, re.M), tree
    assert re.search(rf"^[├└]─ {born[0]} +ended", tree, re.M), tree
    assert re.search(rf"^[│ ]  ├─ @{snapshot} +kept +\(store\) +[\d.]+ .?i?B", tree, re.M), tree
    assert re.search(rf"^[│ ]  └─ {grandchild} +running", tree, re.M), tree

    assert set(cli("kill", "--tree", sandbox).split()) == {sandbox, born[1], grandchild}
    assert cli.json("ls") == []
    cli("snapshot", "rm", snapshot)


def test_run_takes_the_working_tree_and_leaves_nothing(cli, scratch):
    assert "git init" in cli.refusal("run", "true")
    make = """git init -q; mkdir src; echo '*.log' >.gitignore; touch src/ignored.log
        echo 'ls -A . ..; readlink link; exit 9' >src/job; chmod 755 src/job; git add .
        ln -s ../.gitignore src/link; touch 'src/not tracked'"""
    subprocess.run(["sh", "-ec", make], cwd=scratch, check=True)
    done = cli.attempt("run", "--", "./job", cwd=scratch / "src")
    listing = ".:\njob\nlink\nnot tracked\n\n..:\n.gitignore\nsrc\n../.gitignore\n"
    assert (done.returncode, done.stdout, done.stderr) == (9, listing, "")
    assert cli.json("ls") == []

    job = cli.start("run", "sh", "-c", "echo started; sleep 600")
    assert job.stdout.readline() == "started\n"
    job.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert cli.json("ls") == []

    job = cli.start("run", "--linger=5", "sh", "-c", "sleep 6; echo outlasted; sleep 600")
    assert job.stdout.readline() == "outlasted\n"
    job.kill()
    wait_for("its timeout to end the sandbox", lambda: cli.json("ls") == [], 45)


def test_bash_completes_verbs_and_options(binary):
    script = """. <("$0" completions bash)
        COMP_WORDS=(forkyard pause --disk); COMP_CWORD=2
        _forkyard forkyard --disk pause; echo "${COMPREPLY[@]}" """
    assert subprocess.check_output(["bash", "-c", script, binary], text=True) == "--disk-only\n"
