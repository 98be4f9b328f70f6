"""Using up a guest's memory or processes, which takes long under emulation."""

import pytest
from e2b import CommandExitException

from sandboxes import create, shell

# Threads count against the same limit as processes, and are much quicker to make.
SPAWN = """
import _thread, time
_thread.stack_size(32768)
while True:
    _thread.start_new_thread(time.sleep, (600,))
"""


def test_using_up_the_memory_fails_that_command_alone(region):
    sandbox = create()
    bystander = shell(sandbox, "sleep 600 & echo $!")
    with pytest.raises(CommandExitException) as failed:
        shell(sandbox, "tail /dev/zero")
    assert "ran out of memory" in failed.value.error
    assert shell(sandbox, f"ps -o comm= {bystander}") == "sleep"


def test_using_up_the_processes_fails_that_command_alone(region):
    sandbox = create()
    keep_holding = "import sys; sys.excepthook = lambda _, e, __: (print(e, flush=True), input())"
    sandbox.files.write("spawn.py", keep_holding + SPAWN)
    hog = sandbox.commands.run("python3 spawn.py", background=True, stdin=True, timeout=0)
    assert "can't start new thread" in next(iter(hog))[0]
    assert shell(sandbox, "echo next | cat") == "next"
    assert hog.kill()
