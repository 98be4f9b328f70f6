"""The harness's own namespace routes between the hosts, and nftables drops packets there.

No namespace has a default route. The clients and the store's proxy are on the router itself.
"""

import itertools
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

SUBNET = "10.252.0"
ROUTER = f"{SUBNET}.1"
UPLINK = "uplink"

_tables = itertools.count()


def run(*command: str | Path, script: str | None = None) -> str:
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{command} failed: {done.stderr}")
    return done.stdout


def become_router() -> None:
    run("ip", "-batch", "-", script=f"link set lo up\naddress add {ROUTER}/32 dev lo\n")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def attach(name: str, address: str, namespace: Path) -> None:
    """Makes a network namespace, bound to the file `namespace`, with a link to the router."""
    namespace.touch()
    run("unshare", f"--net={namespace}", "true")
    # With `gso_max_segs 1`, a dropped packet is one segment, and not up to 64 KiB of them.
    outside = f"""
        link add {name} gso_max_segs 1 type veth peer {UPLINK} gso_max_segs 1 netns {namespace}
        link set {name} up
        route add {address}/32 dev {name} src {ROUTER}
    """
    inside = f"""
        link set lo up
        link set {UPLINK} up
        address add {address} peer {ROUTER} dev {UPLINK}
        route add {SUBNET}.0/24 via {ROUTER}
    """
    run("ip", "-batch", "-", script=outside)
    run("nsenter", f"--net={namespace}", "ip", "-batch", "-", script=inside)


def one_way(sources: Iterable[str], targets: Iterable[str]) -> list[str]:
    return [f"ip saddr {{ {', '.join(sources)} }} ip daddr {{ {', '.join(targets)} }}"]


def both_ways(some: list[str], others: list[str]) -> list[str]:
    return one_way(some, others) + one_way(others, some)


@contextmanager
def dropping(matches: list[str], percent: int = 100) -> Iterator[Callable[[], int]]:
    """Drops that share of the packets that match. Gives a way to count those dropped."""
    table = f"fault{next(_tables)}"
    chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
    rules = "".join(f"{match} {chance} counter drop\n" for match in matches)
    # The input hook covers what the router receives. What the router sends is not dropped, because
    # that would fail the sending call.
    chains = "".join(
        f"chain on_{hook} {{\ntype filter hook {hook} priority 0\n{rules}}}\n"
        for hook in ["forward", "input"]
    )
    run("nft", "-f", "-", script=f"table ip {table} {{\n{chains}}}\n")

    def dropped() -> int:
        listing = run("nft", "list", "table", "ip", table)
        return sum(map(int, re.findall(r"counter packets (\d+)", listing)))

    try:
        yield dropped
    finally:
        run("nft", "delete", "table", "ip", table)
