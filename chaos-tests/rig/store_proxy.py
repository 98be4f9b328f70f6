"""An HTTP proxy in front of the store, which fails or delays some of the requests when told to."""

import http.client
import random
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal

from findings import clock
from rig.network import ROUTER

FailureMode = Literal["error", "stall", "throttle", "short-read"]


@dataclass
class Injection:
    mode: FailureMode
    share: float
    hits: int = 0
    over: threading.Event = field(default_factory=threading.Event)


class StoreProxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, store_port: int, log: Path, rng: random.Random) -> None:
        self.store_port = store_port
        self.rng = rng
        self.log = log.open("a", buffering=1)
        self.injection: Injection | None = None
        super().__init__((ROUTER, 0), Relay, bind_and_activate=False)
        # This avoids `server_bind`, which looks the address's name up.
        self.socket.bind((ROUTER, 0))
        self.server_activate()
        self.endpoint = f"http://{ROUTER}:{self.socket.getsockname()[1]}"

    @contextmanager
    def injecting(self, mode: FailureMode, share: float) -> Iterator[Injection]:
        injection = self.injection = Injection(mode, share)
        try:
            yield injection
        finally:
            self.injection = None
            injection.over.set()


class Relay(BaseHTTPRequestHandler):
    server: StoreProxy
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # Broken connections are routine, because faults kill the proxy's clients and cut them off.
        with suppress(OSError, http.client.HTTPException):
            super().handle()

    def relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        injection = self.server.injection
        rng = self.server.rng
        self.mode: FailureMode | None = None
        fits = injection and (injection.mode != "short-read" or self.command == "GET")
        if injection and fits and rng.random() < injection.share:
            self.mode = injection.mode
            injection.hits += 1
            if injection.mode == "stall":
                # A stalled request takes effect late, even if its sender has died or has given up.
                injection.over.wait()
        if self.mode == "throttle":
            self.refuse(503, "SlowDown")
        elif self.mode == "error":
            # A request that failed may have had its effect.
            if rng.random() < 0.5:
                self.ask_store(body)
            self.refuse(500, "InternalError")
        else:
            self.answer(*self.ask_store(body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask_store(self, body: bytes) -> tuple[int, dict[str, str], bytes]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.store_port)) as store:
            # The `Host` header is passed on unchanged, because it is signed.
            store.request(self.command, self.path, body or None, dict(self.headers))
            response = store.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            return response.status, headers, response.read()

    def refuse(self, status: int, code: str) -> None:
        body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>"
        self.answer(status, {"content-type": "application/xml"}, body.encode())

    def answer(self, status: int, headers: dict[str, str], body: bytes) -> None:
        request = f"{self.client_address[0]} {self.command} {self.path}"
        self.server.log.write(f"{clock(time.time())} {request} {status} {self.mode or ''}\n")
        headers.pop("transfer-encoding", None)
        headers.setdefault("content-length", str(len(body)))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.mode == "short-read":
            body = body[: len(body) // 2]
            self.close_connection = True
        if self.command != "HEAD":
            self.wfile.write(body)
