"""Makes formatN.tar.xz with the first release that has format N. The tests only read them, so run this just to change
one.

    sudo unshare --mount --uts /usr/bin/python3 tests/staging/rescue/make_format.py BUILD FORMAT
"""

import json
import os
import re
import shutil
import signal
import sys
import tarfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from harness import leftovers  # noqa: E402
from harness.files import CHUNK, error_of, opened  # noqa: E402
from harness.host import Host, run, wait_until  # noqa: E402
from harness.rescue import describe, fill, folder  # noqa: E402
from harness.signals import kill  # noqa: E402

TOP = Path("/mnt")
MOUNTS = [TOP / f"m{node}" for node in range(3)]
STORES = [TOP / f"s{node}" for node in range(3)]
BACKING, IMAGE = TOP / "dir", TOP / "dir.ext4"
SPANNING = b"".join(bytes([number]) * CHUNK for number in (1, 2, 3)) + b"end"


def stop(pids):
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    wait_until(lambda: not any(map(leftovers.alive, pids)), "the daemons have stopped", 60)


def start(host, *options):
    host.stagectl("up", "--nodes", 3, "--mount", TOP / "m{node}", "--store", TOP / "s{node}", "--no-passthrough",
                  *options)


def daemons(host):
    return [node["pid"] for node in json.loads(host.stagectl("status", MOUNTS[0], "--json").stdout)["nodes"]]


def make_format1(host):
    """The job is stopped cleanly in the middle of a rename that is prepared and decided, and with an orphan open."""
    start(host)
    pids = daemons(host)
    fill(MOUNTS, SPANNING)
    (MOUNTS[1] / "d1/cut").write_bytes(b"c" * 9000)
    os.truncate(MOUNTS[1] / "d1/cut", 10)
    (MOUNTS[1] / "d1/moving").write_text("renamed as the job stopped")
    host.stagectl("out", MOUNTS[0] / "d2", TOP / "results")
    with opened(MOUNTS[1] / "d1/growing") as growing, opened(MOUNTS[1] / "d1/orphan") as orphan:
        os.pwrite(growing, b"unsettled", 2 * CHUNK)
        os.write(orphan, b"gone")
        (MOUNTS[1] / "d1/orphan").unlink()
        os.rename(MOUNTS[1] / "d1/moving", MOUNTS[1] / "d2/moved")
        wanted = describe(MOUNTS[0])
        os.rename(MOUNTS[1] / "d2/moved", MOUNTS[1] / "d1/moving")
        interrupt_rename(pids)
        for fd in (growing, orphan):
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), fd)
    for name in ("d1", "d2"):
        del wanted[name]["mtime"]
    return wanted


def interrupt_rename(pids):
    """Node 2 decides. It is paused while node 1 prepares, and decides only when node 1 has stopped."""
    (MOUNTS[1] / "d2/moved").write_text("replaced")
    os.stat(MOUNTS[1] / "d2/moved")
    os.kill(pids[2], signal.SIGSTOP)
    mover = threading.Thread(target=error_of, args=[os.rename, MOUNTS[1] / "d1/moving", MOUNTS[1] / "d2/moved"])
    mover.start()
    time.sleep(0.5)
    stop(pids[1:2])
    mover.join()
    os.kill(pids[2], signal.SIGCONT)
    time.sleep(4)
    stop(pids[::2])


def make_format2(host):
    """Changes of every kind are still to be written back. The directory is kept as an image, for its change times."""
    BACKING.mkdir()
    run("mkfs.ext4", "-q", "-O", "^has_journal", "-I", 256, IMAGE, "16M")
    run("mount", "-o", "loop", IMAGE, BACKING)
    (BACKING / "lost+found").rmdir()
    for name in ("loaded", "unread", "moving", "removed", "replaced", "private"):
        (BACKING / name).write_text(name)
    (BACKING / "patched").write_bytes(b"p" * 2 * CHUNK)
    start(host, "--backing", BACKING, "--exclude", "*.tmp")
    (MOUNTS[1] / "saved").write_text("written back")
    (MOUNTS[2] / "loaded").read_bytes()
    host.stagectl("flush", MOUNTS[0])
    wanted = describe(BACKING)
    run("mount", "-o", "remount,ro", BACKING)
    (MOUNTS[1] / "new").mkdir()
    (MOUNTS[2] / "new/result").write_bytes(b"r" * CHUNK + b"end")
    (MOUNTS[2] / "new/link").symlink_to("result")
    (MOUNTS[1] / "scratch.tmp").write_text("never written back")
    (MOUNTS[1] / "replaced").write_text("its successor")
    with opened(MOUNTS[1] / "patched") as fd:
        os.pwrite(fd, b"patch", CHUNK + 5)
    (MOUNTS[0] / "moving").rename(MOUNTS[0] / "new/moved")
    (MOUNTS[0] / "removed").unlink()
    (MOUNTS[0] / "private").chmod(0o600)
    host.stagectl("down", MOUNTS[0], "--keep", status=None)
    assert describe(BACKING) == wanted
    run("umount", BACKING)
    return wanted


def make_format3(host):
    """Node 2 has been lost and rebuilt, and node 1 has meanwhile gone on without it."""
    start(host, "--copies", 2)
    fill(MOUNTS, SPANNING)
    for mount in MOUNTS:
        os.statvfs(mount)
    kill(daemons(host)[2])
    shutil.rmtree(folder(STORES[2]))
    (MOUNTS[1] / "d1/unprotected").write_text("written while the partner was lost")
    start(host, "--resume", "--rebuild")
    (MOUNTS[2] / "d2/later").write_text("written after the rebuild")
    wanted = describe(MOUNTS[2])
    host.stagectl("down", MOUNTS[0], "--keep")
    return wanted


def make_format4(host):
    """The root and `d1` are split, and some files in both record a name that they have lost."""
    os.environ["STAGEFS_TEST_SPLIT"] = "8"
    start(host)
    fill(MOUNTS, SPANNING)
    for number in range(30):
        top = MOUNTS[number % 2] / ("d1" if number % 5 else "")
        (top / f"file{number}").write_text(str(number))
        if number % 3 == 0:
            os.link(top / f"file{number}", top / "stale")
            os.unlink(top / "stale")
    for mount in MOUNTS:
        os.statvfs(mount)
    wanted = describe(MOUNTS[2])
    host.stagectl("down", MOUNTS[0], "--keep")
    return wanted


def anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main():
    build = os.open(sys.argv[1], os.O_RDONLY)
    run("hostname", "node")
    run("mount", "-t", "tmpfs", "none", TOP)
    shutil.copytree(f"/proc/self/fd/{build}/tools", TOP / "build/tools", ignore=shutil.ignore_patterns("*.p"))
    for store in STORES:
        store.mkdir()
    make = {"1": make_format1, "2": make_format2, "3": make_format3, "4": make_format4}[sys.argv[2]]
    (TOP / "wanted.json").write_text(json.dumps(make(Host(TOP / "build")), indent=1))
    for path in TOP.glob("s?/**/identity"):
        assert "state stopped" in path.read_text()
        path.write_text(re.sub("boot .*", "boot " + "0" * 36, path.read_text()))
        (path.parent / "log").unlink(missing_ok=True)
    with tarfile.open(Path(__file__).with_name(f"format{sys.argv[2]}.tar.xz"), "w:xz") as archive:
        for path in (*STORES, TOP / "wanted.json", *TOP.glob(IMAGE.name)):
            archive.add(path, path.name, filter=anonymous)
    Host(TOP / "build").stagectl("down", MOUNTS[0], "--force", "--discard", status=None)


main()
