"""Kills and stops processes that a test has started, and waits until that has taken effect."""

import os
import signal
from contextlib import contextmanager, suppress

from harness import leftovers
from harness.host import wait_until


def threads(pid):
    """The state of each."""
    try:
        names = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [leftovers.proc_file(pid, f"task/{name}/stat").rpartition(") ")[2][:1] for name in names]


def kill(*pids, number=signal.SIGKILL):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    # The last thread to go closes the descriptors.
    wait_until(lambda: not any(leftovers.alive(pid) or len(threads(pid)) > 1 for pid in pids), "they have ended")


def stop(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(set(threads(pid)) <= {"T", ""} for pid in pids), "all their threads have stopped")


@contextmanager
def stopped(*pids):
    try:
        stop(*pids)
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
