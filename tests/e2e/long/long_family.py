"""Deep and large families. The conformance tests have smaller ones."""

from concurrent.futures import ThreadPoolExecutor

from region import MIB
from sandboxes import ask_keeper, create, fork, shell, start_keeper


def test_memory_and_disk_survive_four_generations_across_hosts(region):
    sandbox = create()
    start_keeper(sandbox, 32)
    checksum = ask_keeper(sandbox, "checksum")
    ask_keeper(sandbox, "churn")
    workers = [region.worker_of(sandbox.sandbox_id)]
    for generation, placement in enumerate(["same-host", "other-host"] * 2, 1):
        shell(sandbox, f"echo {generation} >>lineage")
        parent, sandbox = sandbox, fork(sandbox, placement)
        shell(parent, "echo later >>lineage")
        assert ask_keeper(parent, "audit") == "0 wrong"
        ask_keeper(parent, "scribble")
        assert parent.kill()

        workers.append(region.worker_of(sandbox.sandbox_id))
        assert ask_keeper(sandbox, "checksum") == checksum
        assert ask_keeper(sandbox, "audit") == "0 wrong"
    home, away = workers[0], workers[2]
    assert home != away and workers == [home, home, away, away, home]
    assert shell(sandbox, "cat lineage").split() == ["1", "2", "3", "4"]


def test_sixteen_descendants_read_memory_that_the_host_holds_once(region):
    inherited = 128 * MIB
    parent = create()
    worker = region.worker_of(parent.sandbox_id)
    start_keeper(parent, inherited // MIB)
    checksum = ask_keeper(parent, "checksum")
    children = [fork(parent, "same-host") for _ in range(8)]
    descendants = children + [fork(child, "same-host") for child in children]
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda s: ask_keeper(s, "checksum"), descendants)) == {checksum}

    readers = [vmm for vmm in region.vmms(worker) if vmm.memory("RssShmem") >= inherited]
    assert len(readers) >= len(descendants)
    # The rest of a guest's memory is in these layers too.
    assert sum(vmm.memory("Pss_Shmem") for vmm in readers) < 2.5 * inherited
    assert region.metric(worker, "forkyard_layer_memory_bytes") < 4 * inherited
    # What a VMM has to itself is mostly QEMU's translated code.
    assert sum(vmm.memory("RssAnon") for vmm in readers) < len(readers) * inherited / 2
