"""A matplotlib figure as the data that E2B's SDK makes its `Chart` of."""

import math
import re
from typing import Any

from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.dates import num2date
from matplotlib.patches import Wedge

Chart = dict[str, Any]


def describe(figure: Any) -> Chart:
    charts = [_of_axes(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}


def _of_axes(axes: Any) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        label = axis.get_label_text()
        unit = re.search(r"[(\[]([^)\]]*)[)\]]\s*$", label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}

    wedges = [patch for patch in axes.patches if isinstance(patch, Wedge)]
    bars = [it for it in axes.containers if isinstance(it, BarContainer)]
    dots = [it for it in axes.collections if isinstance(it, PathCollection)]
    # A box plot's whiskers are lines too.
    lines = [line for line in axes.lines if line.get_label() != "_nolegend_"]
    if wedges:
        return chart | {"type": "pie", "elements": [_slice(wedge) for wedge in wedges]}
    if bars:
        return chart | {"type": "bar", "elements": _bars(axes, bars)}
    if lines and len(lines) == len(axes.lines):
        return chart | {"type": "line"} | _points(axes, [(it, it.get_xydata()) for it in lines])
    if dots:
        return chart | {"type": "scatter"} | _points(axes, [(it, it.get_offsets()) for it in dots])
    return chart


def _name(artist: Any, number: int) -> str:
    label = str(artist.get_label())
    return f"Group {number}" if label.startswith("_") else label


def _slice(wedge: Any) -> Chart:
    angle = float(abs(wedge.theta2 - wedge.theta1))
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def _bars(axes: Any, groups: list[Any]) -> list[Chart]:
    elements = []
    for number, group in enumerate(groups):
        along = int(group.orientation == "horizontal")
        axis = (axes.xaxis, axes.yaxis)[along]
        ticks = dict(zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False))
        for bar, value in zip(group, group.datavalues, strict=True):
            middle = bar.get_center()[along]
            _, nearest = min(((abs(tick - middle), tick) for tick in ticks), default=(0, None))
            label = ticks[nearest].get_text() if ticks else str(middle)
            elements.append({"label": label, "group": _name(group, number), "value": float(value)})
    return elements


def _points(axes: Any, series: list[tuple[Any, Any]]) -> Chart:
    chart: Chart = {}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart |= {
            f"{name}_scale": _scale(axis),
            f"{name}_ticks": [_value(axis, tick) for tick in axis.get_ticklocs()],
            f"{name}_tick_labels": [label.get_text() for label in axis.get_ticklabels()],
        }
    chart["elements"] = [
        {
            "label": _name(artist, number),
            "points": [(_value(axes.xaxis, x), _value(axes.yaxis, y)) for x, y in points],
        }
        for number, (artist, points) in enumerate(series)
    ]
    return chart


def _scale(axis: Any) -> str:
    if "Date" in type(axis.get_converter()).__name__:
        return "datetime"
    return "categorical" if hasattr(axis.units, "_mapping") else str(axis.get_scale())


def _value(axis: Any, number: float) -> str | float | None:
    if not math.isfinite(number):
        return None
    if _scale(axis) == "datetime":
        return str(num2date(number).isoformat())  # type: ignore[no-untyped-call]
    return float(number)
