"""A real S3 server on loopback."""

import os
import secrets
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import boto3  # type: ignore[import-untyped]
from botocore.config import Config  # type: ignore[import-untyped]

from region import stop, wait_for

BUCKET = "forkyard"
STORIES = "stories/"


def free_ports(count: int) -> list[int]:
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


class Garage:
    """A server with a key that may create buckets, and with no bucket: `forkyard dev` makes
    that.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port, rpc_port = free_ports(2)
        self.key = f"GK{secrets.token_hex(12)}"
        self.secret = secrets.token_hex(32)
        self.store = self.url(self.port)
        self.env = {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.s3 = self.client(self.port)
        (folder / "garage.toml").write_text(f"""
            metadata_dir = "{folder}/meta"
            data_dir = "{folder}/data"
            db_engine = "sqlite"
            replication_factor = 1
            compression_level = "none"
            rpc_bind_addr = "127.0.0.1:{rpc_port}"
            rpc_public_addr = "127.0.0.1:{rpc_port}"
            rpc_secret = "{secrets.token_hex(32)}"
            [s3_api]
            s3_region = "garage"
            api_bind_addr = "127.0.0.1:{self.port}"
        """)
        self.command = ["garage", "-c", str(folder / "garage.toml")]

    def url(self, port: int) -> str:
        """The store's URL for a region, through the server's own port or a relay's."""
        return f"s3://{BUCKET}?endpoint=http://127.0.0.1:{port}&region=garage"

    def client(self, port: int) -> Any:
        checksums = ["request_checksum_calculation", "response_checksum_validation"]
        return boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            region_name="garage",
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            config=Config(proxies={}, **dict.fromkeys(checksums, "when_required")),
        )

    def __enter__(self) -> Self:
        self.server = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *self.command, "server"],
            env=os.environ | {"RUST_LOG": "error"},
        )
        status = [*self.command, "status"]
        wait_for("Garage", lambda: subprocess.run(status, capture_output=True).returncode == 0)
        node = self.admin("node", "id", "--quiet").partition("@")[0]
        self.admin("layout", "assign", "--zone=here", "--capacity=100G", node)
        self.admin("layout", "apply", "--version=1")
        self.admin("key", "import", "--yes", self.key, self.secret)
        self.admin("key", "allow", "--create-bucket", self.key)
        return self

    def __exit__(self, *_: object) -> None:
        self.server.kill()
        self.server.wait()

    def admin(self, *arguments: str) -> str:
        done = subprocess.run([*self.command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextmanager
    def stalled(self) -> Iterator[None]:
        stop(self.server.pid)
        try:
            yield
        finally:
            self.server.send_signal(signal.SIGCONT)

    def bucket(self) -> str:
        """The bucket's id. A bucket that a key has made has its name for that key alone."""
        rows = (line.split() for line in self.admin("bucket", "list").splitlines())
        [bucket] = (row[0] for row in rows if any(BUCKET in cell for cell in row[1:]))
        return bucket

    @contextmanager
    def refusing_writes(self) -> Iterator[None]:
        permission = ["--write", self.bucket(), "--key", self.key]
        self.admin("bucket", "deny", *permission)
        try:
            yield
        finally:
            self.admin("bucket", "allow", *permission)

    def objects(self) -> dict[str, int]:
        """Each object's key and size, but for stories, which outlive their sandboxes."""
        return {key: size for key, size in self._all().items() if not key.startswith(STORIES)}

    def stories(self) -> list[str]:
        return [key for key in self._all() if key.startswith(STORIES)]

    def _all(self) -> dict[str, int]:
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        objects = (entry for page in pages for entry in page.get("Contents", []))
        return {entry["Key"]: entry["Size"] for entry in objects}

    def layers(self) -> dict[str, int]:
        return {key: size for key, size in self.objects().items() if "/layers/" in key}

    def damage(self, key: str) -> None:
        """Flips one bit in each KiB."""
        body = bytearray(self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read())
        body[512::1024] = bytes(byte ^ 1 for byte in body[512::1024])
        self.s3.put_object(Bucket=BUCKET, Key=key, Body=bytes(body))
