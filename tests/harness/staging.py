"""What the staging tests share: running transfers, describing trees, and a file system with faults."""

import hashlib
import json
import os
import re
import stat
import subprocess
from pathlib import Path

from harness import signals
from harness.files import MIB, noise
from harness.host import BUILD, HERE, wait_until

PIECE = 16 * MIB


def stage(*words, status=0, host=HERE, **options):
    """Runs `in` or `out`, and returns what --json prints."""
    return json.loads(host.stagectl(*words, "--json", status=status, **options).stdout)


def start(*words, host=HERE):
    """Starts a transfer in the background, and returns its ID."""
    return int(host.stagectl(*words, "--async").stdout)


def progress(job, number):
    [transfer] = [transfer for transfer in job.status()["transfers"] if transfer["id"] == number]
    return transfer


def wait_for_bytes(job, number, count):
    wait_until(lambda: any(t["id"] == number and t["bytes"] >= count for t in job.status()["transfers"]),
               f"transfer {number} has moved {count} bytes")


def write(top, files):
    """Makes {relative name: bytes or text} below `top`, and returns `top`."""
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return top


def big(length, seed=0):
    """Quick to make, and no two blocks alike."""
    block = noise(MIB, seed)
    return b"".join(number.to_bytes(8, "big") + block[8:] for number in range(length // MIB + 1))[:length]


def texts(top):
    """{relative name: text} for the regular files below `top`."""
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*")
            if path.is_file() and not path.is_symlink()}


def kept(top):
    """texts(), with the marks taken from the names of conflicts, of which there may be several."""
    found = {}
    for name, text in texts(top).items():
        if re.search(r"\.conflict-[0-9a-f]{8}$", name):
            found.setdefault(name[:-9], set()).add(text)
        else:
            found[name] = text
    return found


def describe(top):
    """All that a copy is to keep, for `top` itself and everything below it."""
    found, first_names = {}, {}
    for path in [top, *sorted(top.rglob("*"))]:
        info, name = path.lstat(), str(path.relative_to(top))
        entry = found[name] = {"mode": stat.filemode(info.st_mode), "mtime": info.st_mtime_ns,
                               "same as": first_names.setdefault(info.st_ino, name)}
        if stat.S_ISLNK(info.st_mode):
            entry["target"] = os.readlink(path)
            continue
        entry["xattrs"] = {key: os.getxattr(path, key) for key in os.listxattr(path) if key.startswith("user.")}
        if stat.S_ISREG(info.st_mode):
            entry["content"] = hashlib.sha1(path.read_bytes()).hexdigest()
    return found


def temps(top):
    return sorted(top.rglob(".stagefs-*"))


def causes(result, end="source"):
    """{the last name of each file that failed: why}."""
    return {Path(error[end]).name: error["cause"] for error in result["errors"] if end in error}


def worker_of(daemon):
    """The ID of a daemon's worker process, or None."""
    for children in Path(f"/proc/{daemon}/task").glob("*/children"):
        for pid in children.read_text().split():
            return int(pid)
    return None


class FaultFs:
    """`path` shows `backing`, with the faults that faultfs.c lists."""

    def __init__(self, directory):
        self.backing, self.path, self.control = directory / "backing", directory / "pfs", directory / "control"
        for path in (self.backing, self.path, self.control):
            path.mkdir(parents=True)
        self.process = subprocess.Popen([BUILD / "tests/harness/faultfs", self.backing, self.path, self.control],
                                        stdout=subprocess.PIPE)
        assert self.process.stdout.readline(), "faultfs did not start"

    def set(self, **faults):
        for name, value in faults.items():
            (self.control / name).write_text(str(value))

    def clear(self):
        for path in self.control.iterdir():
            path.unlink()

    def start_log(self):
        self.set(log="")

    def start_and_hang(self, *words):
        """Starts a transfer, and returns its ID once a read or write of it hangs. clear() lets it go on."""
        self.set(hang=1, log="")
        number = start(*words)
        wait_until(lambda: any(entry[1] in ("read", "write") for entry in self.log()), "the transfer hangs")
        return number

    def log(self):
        """(thread ID, operation, path, ...) for each read, write, flush and rename."""
        return [tuple(line.split()) for line in (self.control / "log").read_text().splitlines()]

    def close(self):
        self.clear()
        self.process.terminate()
        self.process.communicate()


def kill(job, *nodes):
    signals.kill(*(job.pids[node] for node in nodes))
