"""What an autosaved sandbox keeps in the store, and what its team is charged for that."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from e2b import Sandbox

from limited_region import ON_DISK, WORKER, LimitedRegion
from region import MIB, wait_for
from sandboxes import Witness, create, shell

REWRITTEN_MIB = 60
# The guest's kernel, its agent and Python have changed about this much of the template's pages.
OVERHEAD_MIB = 24
MOST_BYTES = 2 * (REWRITTEN_MIB + OVERHEAD_MIB) * MIB
ROUNDS = 8


def layers(region):
    sizes = {}
    for layer in (region.folder / "store").glob("*/layers/*"):
        with suppress(FileNotFoundError):
            sizes[layer.name] = layer.stat().st_size
    return sizes


def test_autosaves_keep_at_most_twice_what_is_live_and_all_of_it_is_counted(binary):
    with (
        TemporaryDirectory(dir=ON_DISK) as folder,
        LimitedRegion(binary, Path(folder, "region"), 1536, ["--accelerator=tcg"]) as region,
    ):
        sandbox = create()
        template = layers(region)
        path = f"/sandboxes/{sandbox.sandbox_id}/autosave"
        witness = Witness.start(sandbox)

        def save(number):
            """Any change of the interval makes one save due at once."""
            before = region.detail(sandbox.sandbox_id).get("savedAt")
            region.api("PUT", path, json={"everySeconds": 3600 + number}).raise_for_status()
            wait_for("a save", lambda: region.detail(sandbox.sandbox_id).get("savedAt") != before)

        def stored_once_counted():
            region.delete_automatic_backups()
            stored = sum(size for name, size in layers(region).items() if name not in template)
            counted = region.api("GET", "/team").json()["usage"]["storedBytes"]
            return stored == counted <= MOST_BYTES and stored

        for number in range(ROUNDS):
            # The first rounds rewrite everything. Each later one leaves alone one more page of
            # each 64 KiB, which keeps a little of every layer in use.
            witness.write("memory", REWRITTEN_MIB, skipped=max(number - 2, 0))
            shell(sandbox, f"echo {number} >note-{number} && sync")
            save(number)
            if number == ROUNDS // 2:
                with region.down(WORKER):
                    pass
        witness.write_file("file", 1)
        stored = wait_for("a small store, all of it counted", stored_once_counted, 60)
        print(f"the store has {stored / MIB:.1f} MiB")
        assert stored > REWRITTEN_MIB * MIB
        witness.check()

        sandbox.pause()
        # The resume then has nothing but the store to read from.
        region.replace_worker()
        resumed = Sandbox.connect(sandbox.sandbox_id)
        witness.check(resumed)
        assert shell(resumed, "cat note-*").split() == [str(number) for number in range(ROUNDS)]
