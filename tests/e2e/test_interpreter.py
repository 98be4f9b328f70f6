"""The stock code interpreter, through E2B's SDK for it and PandaStack's."""

import base64

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox
from pandastack import Client

from builds import build_by_cli, start
from sandboxes import fork

PLOT = """
import matplotlib.pyplot as plt
plt.plot([1, 2], [3, 4], label="a"); plt.title("T"); plt.xlabel("Time (s)"); plt.show()
plt.bar(["x", "y"], [5, 6]); plt.show()
"""
DRAW = "random.random(), float(numpy.random.rand())"


def test_cells_contexts_tables_charts_and_forks(region, command_line):
    build_by_cli(command_line, "code-interpreter")
    sandbox = start(None, Sandbox, envs={"GIVEN": "it's here"})
    run = sandbox.run_code

    first = run("import os, sys; x = 41; print(os.environ['GIVEN']); x + 1")
    assert (first.text, first.execution_count) == ("42", 1)
    assert "".join(first.logs.stdout) == "it's here\n"
    error = run("1 / 0").error
    assert error.name == "ZeroDivisionError" and "1 / 0" in error.traceback
    assert run("os.environ['A']", envs={"A": "lent"}).text == "'lent'"
    assert run("'A' in os.environ").text == "False"
    with pytest.raises(TimeoutException):
        run("import time; time.sleep(600)", timeout=2)

    [table] = run("import pandas; pandas.DataFrame({'a': [1, 2], 'b': ['x', None]})").results
    assert table.data == {"a": [1, 2], "b": ["x", None]} and "<table" in table.html
    line, bars = run(PLOT).results
    assert base64.b64decode(line.png).startswith(b"\x89PNG")
    assert (line.chart.type, line.chart.title, line.chart.x_unit) == ("line", "T", "s")
    assert [(it.label, it.points) for it in line.chart.elements] == [("a", [(1, 3), (2, 4)])]
    assert [(it.label, it.value) for it in bars.chart.elements] == [("x", 5), ("y", 6)]

    run("import numpy, random; random.seed(1); numpy.random.seed(1)")
    children = [fork(sandbox, placement) for placement in ("same-host", "other-host")]
    for child in children:
        assert child.run_code("x, os.environ['E2B_SANDBOX_ID']").text == repr(
            (41, child.sandbox_id)
        )
    draws = [eval(it.run_code(DRAW).text) for it in (sandbox, *children)]
    assert draws[0] == (0.13436424411240122, 0.417022004702574)
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [3, 3]

    context = sandbox.create_code_context(cwd="/tmp")
    assert run("import os; os.getcwd(), 'x' in dir()", context=context).text == "('/tmp', False)"
    assert run("os._exit(1)", context=context).error.name == "KernelDied"
    sandbox.remove_code_context(context)
    assert context.id not in [it.id for it in sandbox.list_code_contexts()]
    address = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999"}
    for path in ("/execute", "/contexts"):
        assert region.api("POST", path, headers=address, json={"code": "1"}).status_code == 401
    for other in (children[0], Sandbox.connect(sandbox.sandbox_id)):
        assert other.list_code_contexts()

    theirs = Client().sandboxes.create()
    assert theirs.run_code("import numpy; print(numpy.arange(3).sum())").stdout == "3\n"
    with theirs.create_code_context() as context:
        context.run_code("y = 2")
        shown = context.run_code("from IPython.display import HTML; print(y); HTML('<b>b</b>')")
        assert shown.stdout == "2\n" and "<b>b</b>" in [it.html for it in shown.results]
        assert "NameError" in context.run_code("z").error
