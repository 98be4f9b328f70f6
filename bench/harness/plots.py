"""A run's figures as SVG files. A plot whose cases were not run is left out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from harness.report import machine, number

Figures = dict[str, Any]

PHASES = {
    "api and commit": "#08519c",
    "capture and wait": "#4292c6",
    "restore": "#9ecae1",
    "guest": "#fdae6b",
}
MET = "#2e8b57"
MISSED = "#c0392b"
OURS = "#08519c"
BASELINE = "#7f7f7f"


def draw(figures: Figures, folder: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    plots: list[Callable[[Axes, Figures], int]] = [ratios, phases, samples]
    for plot in plots:
        figure = Figure(layout="constrained")
        axes = figure.add_subplot()
        if rows := plot(axes, figures):
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
            figure.supxlabel(machine(figures), size=8, color=BASELINE)
            figure.set_size_inches(9, 1.4 + 0.27 * rows)
            figure.savefig(folder / f"{plot.__name__}.svg", metadata={"Date": None})


def ratios(axes: Axes, figures: Figures) -> int:
    for key, it in figures["targets"].items():
        ratio = figures["ratios"][key]
        margin = ratio / it["target"] if it["bound"] == "at least" else it["target"] / ratio
        bar = axes.barh(key, margin, color=MET if it["met"] else MISSED)
        axes.bar_label(bar, [f"{number(ratio)} ({it['bound']} {it['target']})"], padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.25)
    axes.set(title="Each ratio against its target", xlabel="Times as good as the target")
    return len(figures["targets"])


def phases(axes: Axes, figures: Figures) -> int:
    starts = figures["starts"].items()
    starts = {name: it for name, it in starts if it["phases_ms"].keys() <= PHASES.keys()}
    reached = [0.0] * len(starts)
    for phase, colour in PHASES.items():
        widths = [it["phases_ms"].get(phase, {"p50": 0})["p50"] for it in starts.values()]
        axes.barh(list(starts), widths, left=reached, color=colour, label=phase)
        reached = [sum(pair) for pair in zip(reached, widths, strict=True)]
    axes.legend(frameon=False)
    title = "Where a start's time goes: the host's in blue, the guest's in orange"
    axes.set(title=title, xlabel="Median of each phase, in ms")
    return len(starts)


def samples(axes: Axes, figures: Figures) -> int:
    for name, start in figures["starts"].items():
        times = start["first_answer_ms"]["samples"]
        colour = OURS if "api and commit" in start["phases_ms"] else BASELINE
        axes.plot(times, [name] * len(times), "|", color=colour, markersize=10)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", which="both", linewidth=0.3)
    title = "Every sample: Forkyard's in blue, the baselines' in grey"
    axes.set(title=title, xlabel="From the request to the guest's first answer, in ms")
    return len(figures["starts"])
