"""An idle sandbox gives its memory back. `long_elastic.py` has the other ways of doing so."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from limited_region import ON_DISK, LimitedRegion
from region import MIB, wait_for
from sandboxes import PATIENCE_SECONDS, Witness, create, fork

DATA_MIB = 192
# A timer in the guest prints a line every second, until the connection brings one.
TICKER = "until read -t 1 line; do echo tick; done; echo $line"


def test_an_idle_sandbox_shrinks_alive_and_can_then_be_forked_paused_and_resumed(binary):
    options = ["--accelerator=tcg", "--shrink-idle-seconds=2"]
    with (
        tempfile.TemporaryDirectory(prefix="forkyard-test-", dir=ON_DISK) as folder,
        ThreadPoolExecutor() as pool,
        LimitedRegion(binary, Path(folder, "region"), 1024, options) as region,
    ):
        sandbox = create()
        witness = Witness.start(sandbox)
        without_data = region.held_bytes()

        def wait_until_shrunk():
            def has_spilled():
                memory = region.memory_of(sandbox.sandbox_id)
                return memory["shrunk"] and memory["spilledBytes"] >= DATA_MIB * MIB

            wait_for("it to shrink", has_spilled, 60)
            # The emulator has translated more code meanwhile.
            region.wait_until_it_holds(without_data + DATA_MIB * MIB // 3)

        witness.write_file("file", 4)
        witness.write("data", DATA_MIB)
        lines = []
        ticker = sandbox.commands.run(TICKER, background=True, stdin=True, timeout=PATIENCE_SECONDS)
        ended = pool.submit(ticker.wait, on_stdout=lines.append)
        wait_until_shrunk()
        ticks = len(lines)
        wait_for("its timer", lambda: len(lines) > ticks, 60)
        sandbox.commands.send_stdin(ticker.pid, "awake\n")
        assert ended.result().stdout.split()[-1] == "awake"

        wait_until_shrunk()
        child = fork(sandbox, "same-host")
        sandbox.pause()
        witness.check(child)
        child.kill()
        witness.check(sandbox.connect())
