"""The directory that the jobs work on, and a look at it that leaves no trace."""

import os
import stat
import struct
from collections import namedtuple
from contextlib import suppress
from itertools import filterfalse

from harness.files import error_of, opened
from harness.host import run

NAMES = ["a", "b", "log", "d/c", "d/e", "new/f", "x.tmp"]
OLD_ACCESS_S = 1_000_000_000
ACL_OWNING_GROUP = 0x04
_ACL_GROUP_ENTRIES = {0x02, ACL_OWNING_GROUP, 0x08}  # with named users and groups

# `acl` has the entries that the mode does not show. `content` is None for a directory.
Rights = namedtuple("Rights", "mode group acl")
Entry = namedtuple("Entry", "content rights access_s")


def second_group():
    return 100 if os.geteuid() == 0 else max({*os.getgroups()} - {os.getegid()}, default=os.getegid())


def make_directories(top):
    """A project's directory, and in it one with a default ACL."""
    run("sh", "-ec", f"""
        mkdir "$0"; cd "$0"; chgrp {second_group()} .; chmod 2770 .
        mkdir -m 2750 d; setfacl -d -m u:4242:rw,g::r,o::- d""", top)


def populate(top, new_content):
    make_directories(top)
    for name in ("a", "b", "log", "d/c"):
        (top / name).write_bytes(new_content())
        os.utime(top / name, (OLD_ACCESS_S, OLD_ACCESS_S))
    run("sh", "-ec", f"chmod 600 a b; setfacl -m u:4343:r b; chmod 640 log; chgrp {os.getegid()} log", cwd=top)


def _acl(path, kind):
    if error_of(os.getxattr, path, f"system.posix_acl_{kind}") in ("ENODATA", "EOPNOTSUPP"):
        return ()
    entries = struct.iter_unpack("HHi", os.getxattr(path, f"system.posix_acl_{kind}")[4:])
    return tuple(entry for entry in entries if kind == "default" or entry[0] in _ACL_GROUP_ENTRIES)


def rights_of(path):
    info = path.lstat()
    return Rights(f"{stat.S_IMODE(info.st_mode):o}", info.st_gid, (_acl(path, "access"), _acl(path, "default")))


def _is_temporary(name):
    return name.startswith(".stagefs-") and not name.endswith(".kept")


def _stamps(top):
    found = {}
    for directory, subdirectories, files in os.walk(top):
        subdirectories[:] = filterfalse(_is_temporary, subdirectories)
        for name in filterfalse(_is_temporary, subdirectories + files):
            info = os.lstat(f"{directory}/{name}")
            found[os.path.relpath(f"{directory}/{name}", top)] = (info.st_ino, info.st_ctime_ns, info.st_mtime_ns)
    return found


def _entry(path):
    info, content = path.lstat(), None
    if stat.S_ISREG(info.st_mode):
        with opened(path, os.O_RDONLY | os.O_NOATIME) as fd:
            content = os.read(fd, info.st_size + 1)
    return Entry(content, rights_of(path), info.st_atime)


def scan(top):
    """{name: Entry} at one moment, although write-back goes on. A temporary file does not count as a copy."""
    while True:
        with suppress(FileNotFoundError):
            stamps = _stamps(top)
            found = {name: _entry(top / name) for name in stamps}
            if _stamps(top) == stamps:
                return found


def contents(top):
    """{name: content} of a mount on which nothing goes on."""
    return {name: (top / name).read_bytes() for name in _stamps(top) if (top / name).is_file()}
