"""The JavaScript SDKs, unmodified. The tests themselves are in `javascript/`."""

import subprocess

import pytest

from paths import JAVASCRIPT


@pytest.mark.parametrize("sdk", ["e2b", "pandastack"])
def test_javascript_sdk(region, sdk):
    # The fixture has put the region's addresses in this process's environment.
    command = ["node", "--test", "--test-reporter=spec", "--test-timeout=600000", f"{sdk}.test.js"]
    assert subprocess.run(command, cwd=JAVASCRIPT, check=False).returncode == 0
