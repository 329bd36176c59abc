"""Who in a job on this host is connected to whom. Asking the daemons would open connections."""

import os
from contextlib import suppress
from pathlib import Path

ESTABLISHED = "01"


def sockets(pid):
    """(local address, remote address) of each TCP connection of a process."""
    own = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(os.readlink(fd))
    rows = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    return {(row[1], row[2]) for row in rows if row[3] == ESTABLISHED and f"socket:[{row[9]}]" in own}


def peers(job, node):
    """The nodes that it has a connection with, in either direction."""
    far_ends = {(remote, local) for local, remote in sockets(job.pids[node])}
    return {other for other, pid in enumerate(job.pids) if far_ends & sockets(pid)}
