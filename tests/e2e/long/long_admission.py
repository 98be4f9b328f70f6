"""Two workers with a small budget, which admit sandboxes by use and can spill nothing."""

from pathlib import Path

from region import Region, wait_for
from sandboxes import LIFETIME_SECONDS, Witness, create, fork

OPTIONS = ["--accelerator=tcg", "--worker-memory-budget-mib=900", "--spill-mib=0"]
SAME_HOST = {"Forkyard-Placement": "same-host"}


def has_full_weight(pid: int) -> bool:
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    paths = {it: line.split(":")[2] for line in lines for it in line.split(":")[1].split(",")}
    if "cpu" in paths:
        return Path(f"/sys/fs/cgroup/cpu{paths['cpu']}/cpu.shares").read_text() == "1024\n"
    return Path(f"/sys/fs/cgroup{paths['']}/cpu.weight").read_text() == "100\n"


def test_a_worker_admits_more_than_its_budget_and_is_relieved_when_guests_use_it(binary, scratch):
    with Region(binary, scratch / "region", OPTIONS) as region:
        parent = create()
        home = region.worker_of(parent.sandbox_id)
        family = [parent, *parent.fork(count=2, timeout=LIFETIME_SECONDS, api_headers=SAME_HOST)]
        family.append(fork(parent, "same-host"))
        assert all(has_full_weight(region.vmm_of(home, it.sandbox_id).pid) for it in family)

        witnesses = [Witness.start(sandbox) for sandbox in family[:2]]
        for witness in witnesses:
            witness.write("own", 200)
        grow = "python3 -c 'import time; kept = b\"1\" * (350 << 20); time.sleep(600)'"
        family[2].commands.run(grow, background=True, timeout=0).disconnect()

        def moved():
            return [it for it in family[:3] if region.worker_of(it.sandbox_id) != home]

        first = wait_for("a large sandbox to be moved", moved)[0]
        last_move = region.detail(first.sandbox_id)["lastMove"]
        assert (last_move["cause"], last_move["restoredTo"]) == ("drain", None)
        for witness in witnesses:
            witness.check()
