"""A run's figures as tables."""

from collections.abc import Iterable
from typing import Any


def markdown(figures: dict[str, Any]) -> str:
    ratios = (
        [f"`{key}`", number(figures["ratios"][key]), f"{it['bound']} {it['target']}", verdict(it)]
        for key, it in figures["targets"].items()
    )
    others = ([name, number(ratio)] for name, ratio in figures["other_ratios"].items())
    starts = (
        [
            name,
            str(start["first_answer_ms"]["n"]),
            *(number(start["first_answer_ms"][rank]) for rank in ("p50", "p99")),
            number(start["host_ms"]["p50"]),
            number(start["phases_ms"]["guest"]["p50"]),
            *(number(start["first_command_ms"][rank]) for rank in ("p50", "p99")),
        ]
        for name, start in figures["starts"].items()
    )
    measures = (
        [name, str(it["n"]), number(it["p50"]), number(it["p99"]), it["unit"]]
        for name, it in figures["measures"].items()
    )
    start_headings = ["Start, in ms", "Samples", "p50", "p99", "Host", "Guest"]
    parts = [
        machine(figures),
        table(["Ratio", "Result", "Target", ""], ratios),
        table(["Ratio with no target", "Result"], others),
        table([*start_headings, "First command: p50", "p99"], starts),
        table(["Measure", "Samples", "p50", "p99", "Unit"], measures),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def machine(figures: dict[str, Any]) -> str:
    return (
        "{vmm} {vmm_version} under {accelerator}; {cores} cores of {processor}, {memory_gib} GiB, "
        "Linux {kernel}"
    ).format(**figures["machine"])


def verdict(target: dict[str, Any]) -> str:
    return "met" if target["met"] else "missed"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(
        [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", *lines] if lines else []
    )
