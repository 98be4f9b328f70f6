"""Looks for text in a VMM's memory and in stored layers."""

import mmap
import re
from itertools import groupby
from pathlib import Path

from stored import contents

PAGE = mmap.PAGESIZE


def in_memory(pid: int, texts: set[str]) -> set[str]:
    """The texts that are in a process's memory. Only mapped pages are read, so no pager is
    asked.
    """
    found = set()
    ranges = re.findall(r"(?m)^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text())
    with open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap, open(f"/proc/{pid}/mem", "rb", 0) as mem:
        for start, end in ((int(start, 16), int(end, 16)) for start, end in ranges):
            pagemap.seek(start // PAGE * 8)
            flags = pagemap.read((end - start) // PAGE * 8)[7::8]
            for is_present, pages in groupby(flag >> 7 for flag in flags):
                length = len(list(pages)) * PAGE
                if is_present:
                    mem.seek(start)
                    found |= among(mem.read(length), texts)
                start += length
    return found


def in_layers(folder: Path, files: set[Path], texts: set[str]) -> set[str]:
    """The texts that are in the layers among `files`, decrypted with the keys of the dev region at
    `folder`.
    """
    layers = {file for file in files if file.parent.name == "layers" and "#" not in file.name}
    names = {str(file.relative_to(folder / "store")): file for file in layers}
    opened = (contents(folder, name, file.read_bytes()) for name, file in names.items())
    return set().union(*(among(data, texts) for data in opened))


def among(data: bytes, texts: set[str]) -> set[str]:
    return {text for text in texts if text.encode() in data}
