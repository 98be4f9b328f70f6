"""The samples of one run, and the ratios between their medians."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from harness.guest import Guest
from harness.host import Stopwatch

# For each ratio, whether its target is a ceiling or a floor.
TARGETS = {
    "create_vs_floor": ("at most", 3),
    "fork_vs_floor": ("at most", 3.5),
    "fanout_vs_floor": ("at most", 3),
    "full_copy_vs_fork": ("at least", 10),
    "pause_1024_vs_16": ("at most", 2),
    "download_vs_remote_fork": ("at least", 10),
    "remote_bytes_share": ("at most", 0.10),
    "memory_vs_copies": ("at most", 0.10),
    "reserved_vs_held": ("at least", 20),
    "depth_50_vs_1": ("at most", 1.2),
    "commits_vs_etcd": ("at least", 1),
}


@dataclass(frozen=True)
class Start:
    """The time from a request to the guest's first answer. Every phase but `guest` is the
    host's.
    """

    watch: Stopwatch
    total_ms: float
    phases_ms: dict[str, float]


class Results:
    def __init__(self, machine: dict[str, object]) -> None:
        self.machine = machine
        # The samples are keyed by name and unit.
        self.samples: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.starts: dict[str, list[tuple[Start, float]]] = defaultdict(list)
        self.ratios: dict[str, float] = {}
        self.other_ratios: dict[str, float] = {}

    def add(self, name: str, unit: str, *values: float) -> None:
        self.samples[name, unit] += values

    def add_start(self, name: str, start: Start, guest: Guest) -> None:
        """Records a start. It also times the guest's first command, so call it at once."""
        guest.first_command()
        self.starts[name].append((start, start.watch.total()))

    def median(self, name: str) -> float:
        if name in self.starts:
            return statistics.median(start.total_ms for start, _ in self.starts[name])
        [values] = (values for (other, _), values in self.samples.items() if other == name)
        return statistics.median(values)

    def compare(self, key: str, numerator: str, denominator: str) -> None:
        ratios = self.ratios if key in TARGETS else self.other_ratios
        ratios[key] = round(self.median(numerator) / self.median(denominator), 4)

    def figures(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "ratios": self.ratios,
            "other_ratios": self.other_ratios,
            "targets": {key: _verdict(key, ratio) for key, ratio in self.ratios.items()},
            "starts": {name: _start(samples) for name, samples in self.starts.items()},
            "measures": {
                name: {"unit": unit} | _summary(values)
                for (name, unit), values in self.samples.items()
            },
        }


def _verdict(key: str, ratio: float) -> dict[str, object]:
    bound, target = TARGETS[key]
    met = ratio <= target if bound == "at most" else ratio >= target
    return {"bound": bound, "target": target, "met": met}


def _start(samples: list[tuple[Start, float]]) -> dict[str, object]:
    phases = [start.phases_ms for start, _ in samples]
    return {
        "first_answer_ms": _summary([start.total_ms for start, _ in samples]),
        "first_command_ms": _summary([command for _, command in samples]),
        "host_ms": _summary([start.total_ms - start.phases_ms["guest"] for start, _ in samples]),
        "phases_ms": {name: _summary([each[name] for each in phases]) for name in phases[0]},
    }


def _summary(values: list[float]) -> dict[str, Any]:
    """The median and the 99th percentile. The latter is by nearest rank, so with under 100 samples
    it is the largest.
    """
    p99 = sorted(values)[math.ceil(len(values) * 0.99) - 1]
    p50 = statistics.median(values)
    samples = [round(value, 3) for value in values]
    return {"n": len(values), "p50": round(p50, 3), "p99": round(p99, 3), "samples": samples}
