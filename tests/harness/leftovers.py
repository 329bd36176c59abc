"""Finds and removes what one test run started, and nothing else on the machine.

A run's processes inherit the variable named by MARK, whose value is the run's own directory. Its mounts lie below that
directory. Nothing here touches a path on a mount, so it works while a daemon hangs.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

MARK = "STAGEFS_TEST_RUN"
FUSE_CONTROL = "/sys/fs/fuse/connections"
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: ")


def proc_file(pid, name):
    """Empty once the process is gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="surrogateescape")
    except OSError:
        return ""


def alive(pid):
    """A killed process's first thread may end before the others."""
    with suppress(OSError):
        return any(proc_file(pid, f"task/{thread}/stat").rpartition(") ")[2][:1] not in ("", "Z", "X")
                   for thread in os.listdir(f"/proc/{pid}/task"))
    return False


def processes(root):
    """The processes that descend from the run, bar the caller."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if pid != os.getpid() and f"{MARK}={root}" in proc_file(pid, "environ").split("\0")]


def describe(pid):
    waits = []
    with suppress(OSError):
        waits = [proc_file(pid, f"task/{task}/wchan") for task in os.listdir(f"/proc/{pid}/task")]
    return f"{pid} {proc_file(pid, 'cmdline').replace(chr(0), ' ')[:160]} (in {' '.join(waits)})"


def mounts(below="/", pid="self"):
    """{mount point: FUSE connection} for the StageFS mounts below a directory, as a process sees them."""
    found = {}
    for line in proc_file(pid, "mountinfo").split("\n"):
        if " - fuse.stagefs " in line:
            fields = line.split(" ")
            point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[4]))
            if point.is_relative_to(below):
                found[point] = fields[2].partition(":")[2]
    return found


def abort_connections(connections):
    """Fails every pending call. Killing the daemon is not enough when one of its own threads waits in the kernel."""
    script = 'for connection; do echo 1 > "$0/$connection/abort"; done'
    command = ["sh", "-c", script]
    if os.geteuid() == 0:
        command = ["unshare", "--mount", "sh", "-c", f'mountpoint -q "$0" || mount -t fusectl none "$0"; {script}']
    if connections:
        subprocess.run([*command, FUSE_CONTROL, *connections], capture_output=True)


def destroy(pids, below):
    """Ends these processes, and takes away the mounts below a directory."""
    abort_connections({number for pid in ["self", *pids] for number in mounts(below, pid).values()})
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for point in mounts(below):
        subprocess.run(["fusermount3", "-u", "-z", point], capture_output=True)


def sanitizer_reports(directory):
    """The text of each file below a directory that holds a sanitizer's report."""
    texts = (path.read_text(errors="replace") for path in sorted(Path(directory).rglob("*")) if path.is_file())
    return [text[match.start():][:8000] for text in texts if (match := SANITIZER_REPORT.search(text))]
