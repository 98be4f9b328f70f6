"""What a fork inherits, what it does not, and what it costs."""

import time
from contextlib import suppress

import pytest
from e2b import Sandbox, SandboxException

from region import MIB, wait_for
from sandboxes import PATIENCE_SECONDS, ask_keeper, create, fork, shell, start_keeper


def test_the_parent_goes_on_as_the_same_process_and_captures_only_changes(region):
    parent = create()
    worker = region.worker_of(parent.sandbox_id)
    start_keeper(parent, 64)
    shell(parent, "head -c 32M /dev/urandom >data && sync")
    vmm = max(region.vmms(worker), key=lambda vmm: vmm.memory("RssAnon"))

    def captured():
        name = "forkyard_captured_bytes_total"
        return [region.metric(worker, name, f'kind="{kind}"') for kind in ("memory", "disk")]

    def capture():
        before = captured()
        child = fork(parent, "same-host")
        # A capture is counted once it has been copied, and the next one waits for that.
        fork(child, "same-host").kill()
        child.kill()
        return [after - then for after, then in zip(captured(), before, strict=True)]

    uploaded = region.metric(worker, "forkyard_store_written_bytes_total")
    memory, disk = capture()
    assert memory >= 64 * MIB and disk >= 32 * MIB
    memory, disk = capture()
    assert memory < 16 * MIB and disk < 8 * MIB
    assert region.metric(worker, "forkyard_store_written_bytes_total") == uploaded

    def is_alive():
        return vmm.pid in {other.pid for other in region.vmms(worker)}

    wait_for("the children to end", lambda: region.metric(worker, "forkyard_runs") == 1)
    assert is_alive() and shell(parent, "echo here") == "here"
    parent.kill()
    wait_for("the parent's VMM to end", lambda: not is_alive())


def test_a_child_outlives_a_parent_whose_guest_resets_while_it_is_being_copied(region):
    parent = create()
    start_keeper(parent, 128)
    checksum = ask_keeper(parent, "checksum")
    command = "echo armed; read -r key; echo $key >/proc/sysrq-trigger"
    trigger = parent.commands.run(command, background=True, stdin=True, user="root")
    next(iter(trigger))
    child = fork(parent, "same-host")
    # The guest may be gone before it has answered.
    with suppress(SandboxException):
        parent.commands.send_stdin(trigger.pid, "b\n")
    assert "its guest shut down or reset" in region.why_it_ends(parent.sandbox_id)
    assert ask_keeper(child, "checksum") == checksum


def test_each_child_is_its_own_machine(region):
    parent = create()
    children = [*parent.fork(count=3), fork(parent, "other-host")]
    family = [parent, *children]
    randoms = {shell(member, "od -An -N16 -tx8 /dev/urandom") for member in family}
    assert len(randoms) == len(family)
    for member in family:
        assert shell(member, "echo $E2B_SANDBOX_ID") == member.sandbox_id

    def status(sandbox: Sandbox, token_of: Sandbox) -> int:
        token = token_of.connection_config.sandbox_headers["X-Access-Token"]
        headers = sandbox.connection_config.sandbox_headers | {"X-Access-Token": token}
        url = region.env["E2B_SANDBOX_URL"] + "/files?path=/etc/hosts"
        return region.http.get(url, headers=headers).status_code

    assert [status(children[0], token_of=member) for member in family] == [401, 200, 401, 401, 401]


def test_a_restored_clock_is_right_however_old_the_snapshot(region):
    # The template's snapshot is then older than the slack below, several times over.
    time.sleep(max(0.0, (region.folder / "env").stat().st_mtime + 10 - time.time()))
    parent = create()
    for sandbox in (parent, fork(parent, "other-host")):
        earliest = time.time()
        guest = float(shell(sandbox, "date +%s.%N"))
        assert earliest - 2 < guest < time.time() + 2


@pytest.mark.parametrize("placement", ["same-host", "other-host"])
def test_a_fork_leaves_a_stream_whole_and_can_attach_to_its_copy(region, placement):
    parent = create()
    count = "n=0; until [ -e stop ]; do echo $((n += 1)); sleep 0.05; done; echo end"
    command = parent.commands.run(count, background=True, timeout=PATIENCE_SECONDS)
    children = []

    def fork_once(_):
        if not children:
            children.append(fork(parent, placement))
            parent.files.write("stop", "")

    *numbers, last = command.wait(on_stdout=fork_once).stdout.split()
    assert last == "end" and numbers == [str(n + 1) for n in range(len(numbers))]

    [child] = children
    copy = child.commands.connect(command.pid, timeout=PATIENCE_SECONDS)
    assert copy.wait(on_stdout=lambda _: child.files.write("stop", "")).stdout.endswith("end\n")
