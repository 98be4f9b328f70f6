"""Runs its arguments as a command, on what looks like a kernel built without userfaultfd."""

import ctypes
import errno
import os
import struct
import sys

SYS_IOCTL = 16
USERFAULTFD_IOC_NEW = 0xAA00
SECOND_ARGUMENT = 24
PR_SET_SECCOMP = 22
SECCOMP_MODE_FILTER = 2
LOAD_WORD = 0x20
JUMP_IF_EQUAL = 0x15
RETURN = 0x06
FAIL_WITH = 0x0005_0000
ALLOW = 0x7FFF_0000

FILTER = [
    (LOAD_WORD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 3, SYS_IOCTL),
    (LOAD_WORD, 0, 0, SECOND_ARGUMENT),
    (JUMP_IF_EQUAL, 0, 1, USERFAULTFD_IOC_NEW),
    (RETURN, 0, 0, FAIL_WITH | errno.ENOSYS),
    (RETURN, 0, 0, ALLOW),
]

code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in FILTER))
program = struct.pack("HP", len(FILTER), ctypes.addressof(code))
if ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program) != 0:
    sys.exit("cannot install a seccomp filter")
os.execv(sys.argv[1], sys.argv[1:])
