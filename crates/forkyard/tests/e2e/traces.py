"""Looks for text in a VMM's memory and in stored layers."""

import ctypes
import mmap
import re
from itertools import groupby
from pathlib import Path

PAGE = mmap.PAGESIZE
LAYER_HEADER = b"\x01FYL"
FRAME_HEADER = b"\x28\xb5\x2f\xfd"


def in_memory(pid: int, texts: set[str]) -> set[str]:
    """It reads only pages that are mapped, so it asks nothing of a pager."""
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


def in_layers(files: set[Path], texts: set[str]) -> set[str]:
    zstd, size = ctypes.CDLL("libzstd.so.1"), ctypes.c_size_t
    found, chunk = set(), ctypes.create_string_buffer(1 << 16)
    for file in files:
        stored, at = file.read_bytes(), len(LAYER_HEADER)
        found |= among(stored, texts)
        while stored.startswith(LAYER_HEADER) and stored.startswith(FRAME_HEADER, at):
            frame = stored[at : at + 2 * len(chunk)]
            length = zstd.ZSTD_findFrameCompressedSize(frame, size(len(frame)))
            pages = zstd.ZSTD_decompress(chunk, size(len(chunk)), frame, size(length))
            assert length > 0 and pages > 0
            found |= among(chunk.raw[:pages], texts)
            at += length
    return found


def among(data: bytes, texts: set[str]) -> set[str]:
    return {text for text in texts if text.encode() in data}
