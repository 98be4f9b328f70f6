"""Opens a region's encrypted objects by docs/internals/formats.md, with none of Forkyard's code."""

import ctypes
import struct
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
PIECE_OVERHEAD = 32

BLAKE3_IV = bytes.fromhex("67e6096a85ae67bb72f36e3c3af54fa57f520e518c68059babd9831f19cde05b")
KEYED = 16
KEY_CONTEXT = 32
KEY_MATERIAL = 64


def contents(folder: Path, name: str, stored: bytes) -> bytes:
    """The plaintext of a layer or of a whole object. `folder` is that of the dev region."""
    sealing = bytes.fromhex((folder / "certs/sealing.keys").read_text())
    kind = "control" if stored.startswith(b"\x02FYC") else "data"
    secret = blake3(
        sealing,
        blake3(f"forkyard {kind} objects v1".encode(), BLAKE3_IV, KEY_CONTEXT),
        KEY_MATERIAL,
    )

    def decrypt(name, offset, piece):
        key = blake3(struct.pack("<Q", offset) + name.encode(), secret, KEYED)
        return AESGCM(key).decrypt(piece[4:16], piece[16:], None)

    if not stored.startswith(b"\x02FYL"):
        assert stored[:4] in (b"\x02FYE", b"\x02FYC"), f"{name} is not encrypted"
        body = decrypt(name, 0, stored[4:])
        return decompress(body[body.index(ZSTD_MAGIC) :], 64 << 20)
    frames = []
    at = 4
    while at < len(stored):
        end = at + 4 + PIECE_OVERHEAD + struct.unpack_from("<I", stored, at)[0]
        frames.append(decrypt(name.partition("/")[2], at, stored[at + 4 : end]))
        at = end
    # The last frame is the layer's index.
    return b"".join(decompress(frame, 1 << 16) for frame in frames[:-1])


def decompress(frame: bytes, max_bytes: int) -> bytes:
    """Decompresses with libzstd, which Debian's own package tools depend on."""
    zstd = ctypes.CDLL("libzstd.so.1")
    size = ctypes.c_size_t
    zstd.ZSTD_decompress.restype = ctypes.c_ssize_t
    output = ctypes.create_string_buffer(max_bytes)
    count = zstd.ZSTD_decompress(output, size(len(output)), frame, size(len(frame)))
    assert count >= 0
    return ctypes.string_at(output, count)


def blake3(data: bytes, key: bytes, mode: int) -> bytes:
    """The BLAKE3 hash of 1 to 1,024 bytes, which are one chunk."""
    lanes = [(n, n + 4, n + 8, n + 12) for n in range(4)]
    lanes += [(n, 4 + (n + 1) % 4, 8 + (n + 2) % 4, 12 + (n + 3) % 4) for n in range(4)]
    chain = list(struct.unpack("<8I", key))
    mask = 0xFFFFFFFF
    for at in range(0, len(data), 64):
        block = data[at : at + 64]
        flags = mode | (1 if at == 0 else 0) | (10 if at + 64 >= len(data) else 0)
        state = [*chain, *struct.unpack("<4I", BLAKE3_IV[:16]), 0, 0, len(block), flags]
        words = list(struct.unpack("<16I", block.ljust(64, b"\0")))
        for _ in range(7):
            for lane, (a, b, c, d) in enumerate(lanes):
                first, second = words[2 * lane : 2 * lane + 2]
                steps = [
                    (a, b, d, first, 16),
                    (c, d, b, 0, 12),
                    (a, b, d, second, 8),
                    (c, d, b, 0, 7),
                ]
                for sum_at, addend_at, turned_at, word, bits in steps:
                    state[sum_at] = (state[sum_at] + state[addend_at] + word) & mask
                    mixed = state[turned_at] ^ state[sum_at]
                    state[turned_at] = (mixed >> bits | mixed << 32 - bits) & mask
            words = [words[n] for n in (2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8)]
        chain = [state[n] ^ state[n + 8] for n in range(8)]
    return struct.pack("<8I", *chain)
