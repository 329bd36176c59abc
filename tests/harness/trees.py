"""A small tree that nodes look at until they cache all of it, and every kind of change to it."""

import os
import stat
import time

# After this a node caches a directory's absent names and listing, and after as long again its kernel does too.
QUIET_S = 0.11
LOOKED_AT = ["", "d", "d/file", "d/link", "d/sub", "d/sub/deep", "d/new"]
CHANGES = {
    "create": lambda top: (top / "d/new").touch(),
    "mkdir": lambda top: (top / "d/new").mkdir(),
    "link": lambda top: os.link(top / "d/file", top / "d/new"),
    "remove": lambda top: (top / "d/file").unlink(),
    "rename": lambda top: (top / "d/file").rename(top / "d/new"),
    "replace": lambda top: (top / "d/sub/deep").rename(top / "d/file"),
    "retarget": lambda top: ((top / "d/link").unlink(), (top / "d/link").symlink_to("else")),
    "move a directory": lambda top: (top / "d/sub").rename(top / "d/new"),
    "chmod": lambda top: (top / "d/file").chmod(0o600),
    "write": lambda top: (top / "d/file").write_text("longer"),
    "hide a change": lambda top: ((top / "d/new").touch(), os.utime(top / "d", ns=(1, 1))),
}


def plant(top):
    """One tree for each change."""
    for name in CHANGES:
        (top / name / "d/sub").mkdir(parents=True)
        (top / name / "d/file").write_text("old")
        (top / name / "d/sub/deep").write_text("deep")
        (top / name / "d/link").symlink_to("file")
        os.utime(top / name / "d", ns=(1, 1))


def facts(path):
    try:
        info = os.lstat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(info.st_mode):
        return info.st_mode, info.st_nlink, sorted(os.listdir(path))
    return info.st_mode, info.st_nlink, info.st_size, stat.S_ISLNK(info.st_mode) and os.readlink(path)


def look(top, names=CHANGES):
    return {f"{name}/{below}": facts(top / name / below) for name in names for below in LOOKED_AT}


def warm(top, names=CHANGES):
    for _ in range(3):
        time.sleep(QUIET_S)
        look(top, names)


def change(*tops, names=CHANGES):
    for top in tops:
        for name in names:
            CHANGES[name](top / name)
