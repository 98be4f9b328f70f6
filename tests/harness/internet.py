"""Servers that stand in for the internet, in a network namespace that leads nowhere else.

As a program, it serves DNS, HTTP, HTTPS and TCP and UDP echo, and notes all that comes.
"""

import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SITE = "203.0.113.10"
OTHER = "203.0.113.20"
RESOLVER = "203.0.113.53"
PRIVATE = "192.168.7.7"
NAMES = {"site.test": SITE, "api.site.test": SITE, "other.test": OTHER, "inside.test": PRIVATE}
ECHO = 7


def inside(pid: int) -> list[str]:
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def ip(pid: int, *commands: str) -> None:
    script = "\n".join(commands) + "\n"
    subprocess.run([*inside(pid), "ip", "-batch", "-"], input=script, text=True, check=True)


class Internet:
    def __init__(self, pid: int, folder: Path) -> None:
        self.pid = pid
        self.folder = folder
        self.root = folder / "root.pem"
        self.links = 0

    def connect(self, pid: int) -> str:
        """Makes this the default route of that process's namespace, and gives its address."""
        self.links += 1
        link = f"link{self.links}"
        ours, theirs = (f"198.51.100.{self.links * 4 + n}" for n in (1, 2))
        ip(self.pid, f"link add {link} type veth peer name wan netns {pid}")
        ip(self.pid, f"address add {ours}/30 dev {link}", f"link set {link} up")
        ip(pid, f"address add {theirs}/30 dev wan", "link set wan up")
        ip(pid, f"route add default via {ours}")
        return theirs

    def seen(self, words: str) -> int:
        return sum(words in line for line in (self.folder / "seen").read_text().splitlines())


@contextmanager
def internet(folder: Path) -> Iterator[Internet]:
    def certify(name: str, *options: str) -> None:
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        command = ["openssl", "req", "-x509", "-config", "/dev/null", *key, *files, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    certify("root", "-addext", "basicConstraints=critical,CA:TRUE")
    names = "subjectAltName=" + ",".join(f"DNS:{name}" for name in NAMES)
    certify("sites", "-CA", "root.pem", "-CAkey", "root.key", "-addext", names)
    command = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", sys.executable, __file__]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as servers:
        try:
            assert servers.stdout and servers.stdout.readline() == b"ready\n"
            yield Internet(servers.pid, folder)
        finally:
            servers.kill()


def note(line: str) -> None:
    with open("seen", "a") as seen:
        seen.write(line + "\n")


class DnsHandler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        query, server = self.request
        labels = []
        at = 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode().lower())
            at += 1 + length
        name = ".".join(labels)
        note(f"query {name}")
        has_answer = name in NAMES and query[at + 1 : at + 3] == b"\0\1"
        flags = 0x8180 if name in NAMES else 0x8183
        reply = query[:2] + struct.pack("!5H", flags, 1, has_answer, 0, 0) + query[12 : at + 5]
        if has_answer:
            reply += struct.pack("!3HIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(NAMES[name])
        server.sendto(reply, self.client_address)


class UdpEcho(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        payload, server = self.request
        note(f"udp {payload.decode()} from {self.client_address[0]}")
        server.sendto(payload, self.client_address)


class TcpEcho(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        note(f"tcp to {self.request.getsockname()[0]} from {self.client_address[0]}")
        with suppress(ConnectionError):
            while piece := self.request.recv(1 << 16):
                self.request.sendall(piece)


class SiteHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        note(f"get {self.headers['Host']}{self.path} with {self.headers['Authorization']}")
        self.send_response(302 if self.path == "/away" else 200)
        self.send_header("Location", "https://other.test/landed")
        self.send_header("Content-Length", "4")
        self.end_headers()
        self.wfile.write(b"page")

    def log_message(self, *_: object) -> None:
        pass


class WebServer(ThreadingHTTPServer):
    def server_bind(self) -> None:
        """Binds without looking up this machine's name, as `HTTPServer` would."""
        socketserver.TCPServer.server_bind(self)


def serve() -> None:
    addresses = [SITE, OTHER, RESOLVER, PRIVATE]
    script = "link set lo up\n" + "".join(f"address add {it}/32 dev lo\n" for it in addresses)
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("sites.pem", "sites.key")
    secure = WebServer(("", 443), SiteHandler)
    secure.socket = tls.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
    servers: list[socketserver.BaseServer] = [secure, WebServer(("", 80), SiteHandler)]
    servers.append(socketserver.ThreadingTCPServer(("", ECHO), TcpEcho))
    servers.append(socketserver.UDPServer((RESOLVER, 53), DnsHandler))
    servers += [socketserver.UDPServer((address, ECHO), UdpEcho) for address in addresses]
    note("start")
    for server in servers:
        server.handle_error = lambda *_: None  # type: ignore[method-assign]
        threading.Thread(target=server.serve_forever).start()
    print("ready", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    serve()
