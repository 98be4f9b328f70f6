"""Asks a node directly, with another node's certificate."""

import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from socket import create_connection

# Every node's certificate has this name.
NODE_HOST = "node.forkyard.invalid"
PATIENCE_SECONDS = 2


class NodeClient:
    def __init__(self, certificate: Path) -> None:
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(certificate.with_name("ca.pem"))
        self._tls.load_cert_chain(certificate)

    def is_served(self, address: str, port: int, headers: dict[str, str]) -> bool | None:
        """Whether `GET /` succeeds in time. `None` if the node could not be asked."""
        with closing(HTTPConnection(address, port)) as http:
            try:
                line = create_connection((address, port), PATIENCE_SECONDS)
                http.sock = self._tls.wrap_socket(line, server_hostname=NODE_HOST)
                # The node first sends the length of its refusal, which is zero if it accepts the
                # caller.
                if (length := http.sock.recv(1)) not in (b"", b"\0"):
                    raise RuntimeError(f"{address} refused us: {http.sock.recv(length[0])!r}")
                http.request("GET", "/", headers=headers)
            except ssl.SSLCertVerificationError:
                raise
            except OSError:
                return None
            try:
                return http.getresponse().status == 200
            except TimeoutError:
                return False
            except (OSError, HTTPException):
                return None
