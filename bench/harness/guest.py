"""Commands in a guest, sent as the SDKs send them, whether through a gateway or to a bare VM."""

import base64
import json
import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path

PATIENCE_SECONDS = 300
FIRST_COMMAND = "echo ready"


@dataclass(frozen=True)
class Contents:
    """What the probe in a guest has been told to fill its memory with."""

    mib: int
    seed: int = field(default_factory=lambda: secrets.randbits(64))


class Guest:
    def __init__(self, connect: Callable[[], HTTPConnection], headers: dict[str, str]) -> None:
        self.connect = connect
        self.headers = headers

    def post(self, path: str, content_type: str, body: bytes) -> bytes:
        with closing(self.connect()) as connection:
            connection.request("POST", path, body, self.headers | {"Content-Type": content_type})
            response = connection.getresponse()
            answer = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {answer!r}")
        return answer

    def run(self, command: str) -> str:
        process = {"cmd": "/bin/bash", "args": ["-l", "-c", command]}
        start = json.dumps({"process": process, "stdin": False}).encode()
        frame = len(start).to_bytes(5) + start
        frames = self.post("/process.Process/Start", "application/connect+json", frame)
        output = b""
        while frames:
            end = 5 + int.from_bytes(frames[1:5])
            event = json.loads(frames[5:end]).get("event", {})
            frames = frames[end:]
            output += b"".join(map(base64.b64decode, event.get("data", {}).values()))
            if event.get("end", {}).get("exitCode") == 0:
                return output.decode().strip()
        raise RuntimeError(f"`{command}` failed: {output!r}")

    def expect(self, command: str, output: str) -> None:
        if (found := self.run(command)) != output:
            raise AssertionError(f"`{command}` printed {found!r}, not {output!r}")

    def first_command(self) -> None:
        self.expect(FIRST_COMMAND, "ready")

    def start_probe(self, program: Path) -> None:
        self.post("/files?path=probe", "application/octet-stream", program.read_bytes())
        self.expect("chmod +x probe && sync && { ./probe serve 2>&1 & } | head -1", "serving")

    def fill(self, mib: int) -> Contents:
        """Dirties that much memory with new random bytes."""
        contents = Contents(mib)
        self.expect(f"./probe fill {mib} {contents.seed}", "filled")
        return contents

    def check(self, contents: Contents) -> None:
        self.expect(f"./probe check {contents.mib} {contents.seed}", "0 wrong")
