"""A parent with 1 GiB dirty, and a child on a host that has never run a guest."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from boto3.s3.transfer import TransferConfig  # type: ignore[import-untyped]

from garage import BUCKET, Garage
from harness import host
from harness.bare import BareVm, Image
from harness.bench import LARGE_GUEST, LARGE_MIB, Bench
from harness.client import Sandbox
from harness.copies import bare_parent, state_file
from region import MIB

ROUNDS = 3
MEGABITS = 1000
ROUND_TRIP_MS = 20
# The baseline sends parts of a worker's size, and enough at once to fill the link.
PARTS = TransferConfig(multipart_chunksize=16 * MIB, max_concurrency=4, io_chunksize=MIB)
OURS = "remote fork, 1 GiB dirty"
STORED = "remote start from a durable snapshot"
DOWNLOAD = "upload, download and restore, 1 GiB dirty"
FETCHED = f"{STORED}: fetched by the first command's end"
IN_USE = f"{STORED}: memory in use"


def run(bench: Bench) -> None:
    with (
        bench.folder() as folder,
        Garage(folder) as s3,
        link_to(bench, s3.port) as port,
        bench.region(LARGE_GUEST) as client,
        bare_parent(bench, client) as (image, bare),
    ):
        s3.client(port).create_bucket(Bucket=BUCKET)
        bench.take_turns(
            ROUNDS,
            lambda: download(bench, image, bare, s3, port),
            lambda: fork(bench, s3, port),
        )
        # This is sampled once, since what the start fetches hardly varies.
        start_stored(bench, s3, port)
    bench.results.compare("download_vs_remote_fork", DOWNLOAD, OURS)
    bench.results.compare("remote_bytes_share", FETCHED, IN_USE)


@contextmanager
def link_to(bench: Bench, port: int) -> Iterator[int]:
    """Yields a port that relays to `port`, as slowly as a distant store would answer."""
    link = [str(word) for word in (bench.tools, "link", port, MEGABITS, ROUND_TRIP_MS)]
    with subprocess.Popen(["setpriv", "--pdeathsig=KILL", *link], stdout=subprocess.PIPE) as relay:
        try:
            assert relay.stdout
            yield int(relay.stdout.readline())
        finally:
            relay.kill()


@contextmanager
def cold_region(bench: Bench, s3: Garage, port: int) -> Iterator[Sandbox]:
    """A parent in a new region of two workers, each of which sends at the link's rate."""
    with bench.region(LARGE_GUEST, f"--store={s3.url(port)}", workers=2, env=s3.env) as client:
        for worker in ("worker-1", "worker-2"):
            inside = ["nsenter", "--net", f"--target={client.region.nodes[worker]['pid']}"]
            limit = f"tc qdisc add dev eth0 root tbf rate {MEGABITS}mbit burst 128k latency 20ms"
            subprocess.run([*inside, *limit.split()], check=True)
        yield bench.parent(client)


def fork(bench: Bench, s3: Garage, port: int) -> None:
    with (
        cold_region(bench, s3, port) as parent,
        bench.sample_fork(OURS, parent, LARGE_MIB, "other-host") as child,
    ):
        bench.results.add(f"{OURS}: fetched by the first command's end", "MiB", child.fetched_mib())
        parent.client.region.wait_until_durable(child.id)
        bench.results.add(f"{OURS}: durable", "ms", child.start.watch.total())


def start_stored(bench: Bench, s3: Garage, port: int) -> None:
    with cold_region(bench, s3, port) as parent:
        contents = parent.fill(LARGE_MIB)
        used_kib = parent.run("awk '/^Mem(Total|Free)/ {print $2}' /proc/meminfo").split()
        snapshot = parent.snapshot()
        host.wait_for_quiet()
        child = parent.client.create(snapshot, "other-host")
        bench.results.add_start(STORED, child.start, child)
        # The count runs from the worker's start, so it includes what was fetched of the template.
        bench.results.add(FETCHED, "MiB", child.fetched_mib())
        bench.results.add(IN_USE, "MiB", (int(used_kib[0]) - int(used_kib[1])) / 1024)
        child.check(contents)


def download(bench: Bench, image: Image, parent: BareVm, s3: Garage, port: int) -> None:
    contents = parent.fill(LARGE_MIB)
    bucket = s3.client(port)
    with BareVm(image, mapped=False) as child, state_file() as sent, state_file() as received:
        host.wait_for_quiet()
        watch = host.Stopwatch()
        parent.save(sent.fileno())
        phases = {"save": watch.lap()}
        bucket.upload_file(f"/proc/self/fd/{sent.fileno()}", BUCKET, "state", Config=PARTS)
        phases["upload"] = watch.lap()
        bucket.download_fileobj(BUCKET, "state", received, Config=PARTS)
        phases["download"] = watch.lap()
        child.set_state_file(received.fileno())
        bench.results.add_start(DOWNLOAD, child.load(watch, **phases), child)
        bench.results.add(f"{DOWNLOAD}: sent each way", "MiB", received.seek(0, 2) / MIB)
        child.check(contents)
