"""Runs in a guest: a site on loopback that says what it was sent, and echoes over WebSocket."""

import base64
import hashlib
import json
import os
import socket
import socketserver

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
visits = 0


# http.server takes seconds to import under emulation.
class Visit(socketserver.StreamRequestHandler):
    def handle(self):
        global visits
        while line := self.rfile.readline().decode():
            rows = (row.decode().partition(":") for row in iter(self.rfile.readline, b"\r\n"))
            headers = {name.lower(): value.strip() for name, _, value in rows}
            path = line.split()[1]
            if "sec-websocket-key" in headers:
                return self.echo(headers["sec-websocket-key"])
            if path == "/forge":
                forged = "Forkyard-Refusal: no-run\r\nForkyard-Answered-By: gateway\r\n"
                self.answer("502 Forged", forged, {"from": "guest"})
                continue
            visits += 1
            body = self.rfile.read(int(headers.get("content-length", 0)))
            seen = {"path": path, "headers": headers, "sha256": hashlib.sha256(body).hexdigest()}
            self.answer("200 OK", "", seen | {"sandbox": socket.gethostname(), "visits": visits})

    def answer(self, status, headers, value):
        body = json.dumps(value)
        head = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        self.wfile.write((head + body).encode())

    def echo(self, key):
        """Echoes WebSocket frames, which must be under 126 bytes."""
        accept = base64.b64encode(hashlib.sha1((key + WEBSOCKET_GUID).encode()).digest())
        head = b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        self.wfile.write(head + b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
        while frame := self.rfile.read(6):
            kind = frame[0]
            length = frame[1] & 0x7F
            mask = frame[2:]
            payload = (byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([kind, length, *payload]))
            if kind & 0x0F == 8:
                return


class OnIpv6(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6


servers = [
    socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Visit),
    OnIpv6(("::1", 8006), Visit),
]
for server in servers:
    if os.fork() == 0:
        server.serve_forever()
