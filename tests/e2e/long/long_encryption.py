"""Sealed commands, changing a region's key, and pausing over a slow link."""

import secrets
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
from e2b import BuildException, Sandbox, Template, Volume

from builds import build
from command_line import CommandLine
from garage import Garage
from region import Region, wait_for
from sandboxes import create, shell

UPLINK_BYTES_A_SECOND = 20_000_000 / 8


def test_the_command_that_failed_a_build_is_sealed(region):
    word = secrets.token_hex(16)
    with pytest.raises(BuildException, match=word):
        build(Template().from_template("base").run_cmd(f"false {word}"), "sealed-failure")
    files = [file for file in region.folder.glob("control-*/**/*") if file.is_file()]
    logs = b"".join(file.read_bytes() for file in files)
    region.api("DELETE", "/templates/sealed-failure").raise_for_status()
    assert b"sealed-failure" in logs and word.encode() not in logs


def test_an_old_key_can_go_once_the_store_is_rekeyed(binary, scratch):
    folder, options = scratch / "region", ["--accelerator=tcg"]
    file, new = folder / "certs/sealing.keys", secrets.token_hex(32) + "\n"
    with Region(binary, folder, options), CommandLine(binary, scratch) as cli:
        sandbox, volume = create(), Volume.create("notes")
        shell(sandbox, "echo kept >/dev/shm/note")
        sandbox.pause()
        volume.write_file("/note", "filed")
        cli("cluster", "backup")
        [old_id] = cli.json("store", "check")["keys"]
        (scratch / "new.keys").write_text(new)
        assert old_id in cli.refusal("store", "check", "--keys=new.keys")

    file.write_text(new + file.read_text())
    with Region(binary, folder, options), CommandLine(binary, scratch) as cli:
        wait_for("the new key", lambda: cli.json("cluster", "sealing")[0]["inUse"])
        newest, old = cli.json("cluster", "sealing")
        assert old["id"] == old_id and newest["lackedBy"] == []
        assert cli.json("store", "rekey")["rewritten"] > 4
        assert cli.json("store", "check")["keys"].keys() == {newest["id"]}
        assert old["values"] == 0

    file.write_text(new)
    with Region(binary, folder, options) as region, CommandLine(binary, scratch) as cli:
        assert shell(Sandbox.connect(sandbox.sandbox_id), "cat /dev/shm/note") == "kept"
        assert Volume.connect(volume.volume_id).read_file("/note") == "filed"
        assert cli.json("store", "check")["damaged"] == []

        with region.down("worker-2") as enter:
            file.write_text(secrets.token_hex(32))
            assert region.start_worker("worker-2", enter).wait(60) == 1
            file.write_text(new)
        assert f"encrypts with key {newest['id']}" in (folder / "worker-2.log").read_text()


class Uplink(ThreadingTCPServer):
    """A relay to Garage. Once it is slow, all that is sent through it shares 20 Mbit/s."""

    daemon_threads = True

    def __init__(self, to_port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.to_port, self.is_slow = to_port, False
        self.lock, self.free_at = threading.Lock(), 0.0

    def carry(self, count):
        if self.is_slow:
            with self.lock:
                now = time.monotonic()
                until = self.free_at = max(self.free_at, now) + count / UPLINK_BYTES_A_SECOND
            time.sleep(until - now)


class Relay(BaseRequestHandler):
    def handle(self):
        def copy(source, sink, carry):
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    carry(len(data))
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", self.server.to_port)) as garage:
            answers = threading.Thread(target=copy, args=[garage, self.request, int], daemon=True)
            answers.start()
            copy(self.request, garage, self.server.carry)
            answers.join()


def test_large_pauses_succeed_over_20_mbit_a_second(binary, scratch):
    (scratch / "garage").mkdir()
    with Garage(scratch / "garage") as garage, Uplink(garage.port) as link:
        threading.Thread(target=link.serve_forever, daemon=True).start()
        options = [f"--store={garage.url(link.server_address[1])}", "--accelerator=tcg"]
        with Region(binary, scratch / "region", options, garage.env) as region:
            sandboxes = [create(), create()]
            fill = "head -c 64M /dev/urandom >/dev/shm/noise; cksum /dev/shm/noise"
            sums = [shell(sandbox, fill) for sandbox in sandboxes]
            link.is_slow = True
            # Eight parts of 16 MiB share the link, so each takes most of a minute.
            with ThreadPoolExecutor() as pool:
                paths = [f"/sandboxes/{it.sandbox_id}/pause" for it in sandboxes]
                answers = list(pool.map(lambda path: region.api("POST", path), paths))
            assert [answer.status_code for answer in answers] == [204, 204]
            assert [shell(it.connect(), "cksum /dev/shm/noise") for it in sandboxes] == sums
        link.shutdown()
