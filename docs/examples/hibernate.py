"""Pauses a sandbox, which frees its host, and finds its process alive afterwards."""

from e2b import Sandbox

# The count is only in this process's memory.
COUNTER = "while read -r _; do echo $((++count)) >answers; done <>questions"


def count(sandbox: Sandbox) -> int:
    return int(sandbox.commands.run("echo >questions; cat answers").stdout)


# It also pauses by itself when its timeout passes, and any request wakes it.
with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
    sandbox.commands.run(f"mkfifo questions answers; ({COUNTER}) &")
    print("count", count(sandbox))

    # This returns once the memory and the disk are in the object store.
    sandbox.pause()
    print("state", sandbox.get_info().state.value)

    # Any program that has the id can do this, days later.
    print("count", count(Sandbox.connect(sandbox.sandbox_id)), "after connect")

    sandbox.pause()
    print("count", count(sandbox), "after waking by itself")
