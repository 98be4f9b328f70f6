"""One fork too wide for one host. `-s` shows its times."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox

from conftest import WORKERS
from region import Region, wait_for
from sandboxes import LIFETIME_SECONDS, create, shell

WIDTH = 64
# Room for 40 sandboxes on each worker.
OPTIONS = ["--accelerator=tcg", f"--worker-memory-mib={40 * 512}"]


def test_sixty_four_children_spill_over_two_workers_with_their_own_variables(binary, scratch):
    with Region(binary, scratch / "region", OPTIONS) as region:
        parent = create()
        home = region.worker_of(parent.sandbox_id)
        shell(parent, "echo inherited >/dev/shm/note")
        children = [{"envVars": {"N": f"{n}"}, "metadata": {"n": f"{n}"}} for n in range(WIDTH)]
        url = f"{region.env['E2B_API_URL']}/sandboxes/{parent.sandbox_id}/fork"
        headers = {"X-API-KEY": region.env["E2B_API_KEY"], "Accept": "application/x-ndjson"}
        body = {"children": children, "timeout": LIFETIME_SECONDS}

        began, lines, seconds = time.monotonic(), [], []
        with region.http.stream("POST", url, headers=headers, json=body) as answer:
            assert answer.status_code == 201, answer.read()
            for line in answer.iter_lines():
                seconds.append(time.monotonic() - began)
                lines.append(json.loads(line))
        assert [line for line in lines if "error" in line] == []
        assert sorted(line["index"] for line in lines) == list(range(WIDTH))
        landed = Counter(line["sandbox"]["workerID"] for line in lines)
        print(f"first ready in {seconds[0]:.2f} s, last in {seconds[-1]:.2f} s: {dict(landed)}")
        assert set(landed) == set(WORKERS) and landed[home] == 39

        def check(line):
            child = Sandbox.connect(line["sandbox"]["sandboxID"])
            assert shell(child, "echo $N $(</dev/shm/note)") == f"{line['index']} inherited"
            assert child.get_info().metadata == {"n": str(line["index"])}

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, lines))
        killed = region.api("DELETE", f"/sandboxes/{parent.sandbox_id}/tree").json()["killed"]
        assert len(killed) == WIDTH + 1
        for worker in WORKERS:
            wait_for(f"{worker} to empty", lambda w=worker: region.metric(w, "forkyard_runs") == 0)
