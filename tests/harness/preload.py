"""What the preload library's tests share: a process that has the library, and proof that it is at work."""

import os
from pathlib import Path

from harness.host import BUILD, SOURCE

LIBRARY = BUILD / "fs/preload/libstagefs-preload.so"
PROGRAMS = SOURCE / "tests/fs/preload/programs"

# Given to each Agent.
PRELUDE = """
import ctypes, errno, resource, socket, subprocess
from ctypes import c_long as long, c_void_p as pointer
libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = libc.fdopen.restype = libc.freopen.restype = pointer
def warm(fd):
    for _ in range(5):
        os.pwrite(fd, b"w", 0)
def stream(path, mode):
    return pointer(libc.fopen(os.fsencode(path), mode))
None"""


def own_descriptors(pid):
    """The numbers under which a process has files of a store open."""
    return sorted(int(link.name) for link in Path(f"/proc/{pid}/fd").iterdir() if "/stagefs-" in os.readlink(link))
