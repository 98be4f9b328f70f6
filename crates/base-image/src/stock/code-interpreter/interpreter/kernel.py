"""An IPython extension, in each kernel: the sandbox's variables, reseeding, tables and charts."""

import importlib
import json
import os
import random
import shlex
import signal
import sys
from contextlib import suppress
from typing import Any

from . import CHART, RUN, TABLE

# They are those of the hook, which runs as root.
NOT_OURS = {"HOME", "LOGNAME", "OLDPWD", "PWD", "SHELL", "USER"}
MAX_TABLE_CELLS = 1_000_000

_given: dict[str, str] = {}
_hidden: dict[str, str | None] = {}


def load_ipython_extension(shell: Any) -> None:
    formatters = importlib.import_module("IPython.core.formatters")
    for media_type, module, kind, render in [
        (TABLE, "pandas.core.frame", "DataFrame", _table),
        (CHART, "matplotlib.figure", "Figure", _chart),
    ]:
        formatter = formatters.BaseFormatter(parent=shell.display_formatter)
        formatter.format_type, formatter._return_type = media_type, str
        # Any other object would be shown by its `__repr__`.
        formatter.print_method = "_never_defined_"
        # Choosing a backend for matplotlib clears every formatter's entry for a figure.
        formatter.pop = lambda *_: None
        formatter.for_type_by_name(module, kind, render)
        shell.display_formatter.formatters[media_type] = formatter
        shell.display_formatter.active_types.append(media_type)
    signal.signal(signal.SIGURG, _on_new_run)
    (RUN / f"pid-{os.getpid()}").touch()
    _on_new_run()


def _on_new_run(*_: object) -> None:
    before = os.environ.get("E2B_SANDBOX_ID")
    with suppress(OSError, ValueError):
        words = (word.partition("=") for word in shlex.split((RUN / "variables").read_text()))
        now = {name: value for name, equals, value in words if equals and name not in NOT_OURS}
        for gone in _given.keys() - now.keys():
            os.environ.pop(gone, None)
        # What the user's code has set stays, unless the sandbox's own value has changed.
        os.environ.update(now.items() - _given.items())
        _given.clear()
        _given.update(now)
    # A resumed sandbox goes on with the seed that its user chose.
    if os.environ.get("E2B_SANDBOX_ID") != before:
        random.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()


def lend(variables: dict[str, str]) -> None:
    """Sets variables until the next call."""
    for name, value in _hidden.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _hidden.clear()
    _hidden.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


def _table(frame: Any) -> str | None:
    if frame.size > MAX_TABLE_CELLS:
        return None
    split = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str))
    columns = enumerate(split["columns"])
    return json.dumps({str(name): [row[at] for row in split["data"]] for at, name in columns})


def _chart(figure: Any) -> str | None:
    from .charts import describe

    # The picture is still shown.
    with suppress(Exception):
        return json.dumps(describe(figure), allow_nan=False)
    return None
