"""Tries several fixes for a repository's failing tests side by side, and keeps the best."""

from concurrent.futures import ThreadPoolExecutor

from e2b import CommandExitException, Sandbox

REPO = "/home/user/stats"
SOURCE = """\
def median(values):
    middle = len(values) // 2
    return values[middle]
"""
TESTS = """\
import unittest
from stats import median

class Median(unittest.TestCase):
    def test_sorted(self):
        self.assertEqual(median([1, 2, 3]), 2)

    def test_unsorted(self):
        self.assertEqual(median([3, 1, 2]), 2)

    def test_even(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
"""
# In an agent, a model writes these.
FIXES = {
    "sort first": "sorted(values)[middle]",
    "take the lower": "sorted(values)[middle - 1]",
    "average the middle": "(sorted(values)[middle] + sorted(values)[~middle]) / 2",
}


def failures(sandbox: Sandbox) -> int:
    """A failed test is a `CommandExitException`. Any other exception is no verdict on the fix."""
    try:
        sandbox.commands.run("python3 -B -m unittest", cwd=REPO)
    except CommandExitException as failed:
        return max(
            1, sum(line.startswith(("FAIL:", "ERROR:")) for line in failed.stderr.splitlines())
        )
    return 0


def attempt(child: Sandbox, fix: str) -> int:
    child.files.write(f"{REPO}/stats.py", SOURCE.replace("values[middle]", FIXES[fix]))
    return failures(child)


with Sandbox.create() as parent:
    parent.files.write(f"{REPO}/stats.py", SOURCE)
    parent.files.write(f"{REPO}/test_stats.py", TESTS)
    parent.commands.run(
        "git init -q && git config user.name Agent && git config user.email agent@localhost"
        " && git add . && git commit -qm 'Add median'",
        cwd=REPO,
    )
    print(f"before: {failures(parent)} failing")

    # Every child has the repository, and the caches that the test run has warmed.
    forks = dict(zip(FIXES, parent.fork(count=len(FIXES)), strict=True))
    children = {fix: child for fix, child in forks.items() if isinstance(child, Sandbox)}
    try:
        with ThreadPoolExecutor() as pool:
            scores = dict(
                zip(children, pool.map(attempt, children.values(), children), strict=True)
            )
        for fix, score in scores.items():
            print(f"{fix}: {score} failing")
        best = min(scores, key=scores.__getitem__)
        patch = children[best].commands.run("git diff", cwd=REPO).stdout
    finally:
        for child in children.values():
            child.kill()

    parent.files.write("/tmp/best.patch", patch)
    parent.commands.run("git apply /tmp/best.patch && git commit -qam 'Fix median'", cwd=REPO)
    print(f"kept {best!r}: {failures(parent)} failing")
