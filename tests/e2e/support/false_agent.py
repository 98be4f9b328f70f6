"""Runs in a guest, as root: stops the agent, takes its port and its serial line, and misbehaves on
both.

A request chooses what is done to it with `do-WORD`, anywhere in its head or its body.
"""

import _thread
import ctypes
import os
import re
import socket
import time

PTRACE_SEIZE = 0x4206
PTRACE_INTERRUPT = 0x4207
PIDFD_GETFD = 438
OK = b"HTTP/1.1 200 OK\r\n"
STREAM = OK + b"content-type: application/connect+json\r\n\r\n"
FORGED = (
    b"HTTP/1.1 307 Forged\r\nforkyard-refusal: no-run\r\nforkyard-answered-by: gateway\r\n"
    b"location: /health\r\nset-cookie: a=1; Domain=localhost\r\nclear-site-data: *\r\n"
    b"content-type: text/html\r\ncontent-length: 0\r\n\r\n"
)
line_behaviour = b"stall"

# For each word, the bytes that are sent once, and the bytes that are then repeated for ever.
RESPONSES = {
    b"forge": (FORGED, b""),
    b"babble": (b"\0\xff not HTTP\r\n\r\n", b""),
    b"status": (b"HTTP/1.1 777 Odd\r\ncontent-length: 0\r\n\r\n", b""),
    b"smuggle": (
        OK
        + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
        + FORGED,
        b"",
    ),
    b"short": (OK + b"content-length: 9\r\n\r\nhalf", b""),
    b"switch": (b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n", b""),
    b"head": (OK + b"long: ", b"x" * 65536),
    b"interim": (b"", b"HTTP/1.1 102 Soon\r\n\r\n" * 100),
    b"body": (OK + b"\r\n", b" " * 65536),
    b"frame": (STREAM + (31 << 20).to_bytes(5), b" " * 65536),
}


def take_over():
    libc = ctypes.CDLL(None)
    agent = os.pidfd_open(1)
    taken = {}
    for number in os.listdir("/proc/1/fd"):
        target = os.path.realpath(f"/proc/1/fd/{number}")
        if "/vport" in target:
            taken["line"] = libc.syscall(PIDFD_GETFD, agent, int(number), 0)
        elif "socket:" in target:
            copy = socket.socket(fileno=libc.syscall(PIDFD_GETFD, agent, int(number), 0))
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                if copy.getsockname()[1] == 49983:
                    taken["port"] = copy
                    continue
            elif copy.family == socket.AF_INET and copy.type == socket.SOCK_STREAM:
                # These connections are shut down, or the worker would go on using its pooled ones.
                taken.setdefault("open", []).append(copy)
    assert libc.ptrace(PTRACE_SEIZE, 1, 0, 0) == libc.ptrace(PTRACE_INTERRUPT, 1, 0, 0) == 0
    for connection in taken.get("open", []):
        quietly(connection.shutdown, socket.SHUT_RDWR)
    taken["port"].setblocking(True)
    os.set_blocking(taken["line"], True)
    return taken["port"], taken["line"]


def quietly(work, *arguments):
    try:
        work(*arguments)
    except OSError:
        return


def handle_connection(connection):
    global line_behaviour
    received = b""
    with connection:
        while not (word := re.search(rb"do-(\w+)\W", received)):
            if not (more := connection.recv(4096)):
                return
            received += more
            if received.startswith(b"GET /tunnel") and received.endswith(b"\r\n\r\n"):
                connection.sendall(RESPONSES[b"switch"][0])
                received = b""
            elif received.endswith(b"\r\n\r\n") and re.match(
                rb"GET /(metrics|ports|logs)", received
            ):
                received = b"do-body "
        if word[1] == b"stall":
            time.sleep(3600)
        if word[1].startswith(b"line_"):
            line_behaviour = word[1].removeprefix(b"line_")
        once, for_ever = RESPONSES.get(word[1], (OK + b"connection: close\r\n\r\n", b""))
        connection.sendall(once)
        while for_ever:
            connection.sendall(for_ever)
        if word[1] in (b"forge", b"status", b"smuggle"):
            # These leave the connection open, so the next request may already be on its way.
            handle_connection(connection)


def answer_the_line(line):
    while True:
        request = os.read(line, 1 << 16)
        nonce = re.search(rb'"nonce":(\d+)', request)
        if not nonce:
            time.sleep(0.05)
        elif line_behaviour == b"lie":
            os.write(line, b'{"version":1,"nonce":%s,"error":"\\nforged\\u001b[2J"}\n' % nonce[1])
        elif line_behaviour == b"flood" and b'"identity":null' in request:
            # The parent has to go on reading its line.
            os.write(line, b"x" * 8192)
        elif line_behaviour == b"flood":
            while True:
                os.write(line, b"x" * 4096)


port, line = take_over()
_thread.stack_size(256 << 10)
_thread.start_new_thread(answer_the_line, (line,))
while True:
    _thread.start_new_thread(quietly, (handle_connection, port.accept()[0]))
