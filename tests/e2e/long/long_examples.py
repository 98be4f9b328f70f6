"""The programs in docs/examples, run as a reader would run them."""

import subprocess
import sys

import pytest

from paths import CHECKOUT

EXAMPLES = CHECKOUT / "docs" / "examples"
OUTPUTS = {
    "best_of_n.py": """\
before: 2 failing
sort first: 1 failing
take the lower: 3 failing
average the middle: 0 failing
kept 'average the middle': 0 failing
""",
    "tree_search.py": """\
depth 1: 4 3
depth 2: 12 9 7 6
depth 3: 15 12 27 36
best: 1 +3 *3 +3 = 15
one call ended the last 2
""",
    "undo.py": """\
after the command: file False, process False
undone: rm thesis.txt; pkill -x sleep; while pgrep -x sleep; do :; done
after the undo: file True, process True
""",
    "hibernate.py": """\
count 1
state paused
count 2 after connect
count 3 after waking by itself
""",
}


@pytest.mark.parametrize("name", sorted(example.name for example in EXAMPLES.glob("*.py")))
def test_an_example_gets_its_result_and_leaves_no_sandbox(region, name):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout) == (0, OUTPUTS[name]), done.stderr
    assert region.api("GET", "/v2/sandboxes").json() == []
    assert f"]({name})" in (EXAMPLES / "README.md").read_text()
