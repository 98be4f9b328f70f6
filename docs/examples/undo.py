"""Takes back a command that deleted a file and killed a process."""

import os

import httpx
from e2b import Sandbox

api = httpx.Client(
    base_url=os.environ["E2B_API_URL"],
    headers={"X-API-KEY": os.environ["E2B_API_KEY"]},
    timeout=60,
)


def report(sandbox: Sandbox, pid: int) -> str:
    """It runs no command, which would be the next to be undone."""
    exists = sandbox.files.exists
    return f"file {exists('thesis.txt')}, process {exists(f'/proc/{pid}')}"


with Sandbox.create() as sandbox:
    sandbox.files.write("thesis.txt", "four years of work")
    job = sandbox.commands.run("sleep 600", background=True, timeout=0)
    job.disconnect()

    # From here on, a checkpoint is taken before each command.
    api.put(f"/sandboxes/{sandbox.sandbox_id}/checkpoints", json={"keep": 8}).raise_for_status()
    sandbox.commands.run("rm thesis.txt; pkill -x sleep; while pgrep -x sleep; do :; done")
    print("after the command:", report(sandbox, job.pid))

    answer = api.post(f"/sandboxes/{sandbox.sandbox_id}/undo").raise_for_status().json()
    print("undone:", answer["undone"])
    # The id and the token are the same, so the same object goes on working.
    print("after the undo:", report(sandbox, job.pid))
