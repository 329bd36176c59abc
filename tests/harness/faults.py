"""Ways to kill, stop and restart a job's daemons."""

import errno
import time

from harness import leftovers
from harness.host import wait_until

TIMEOUT = 2
SHORT = ("--timeout", f"{TIMEOUT}s")
ENDLESS = ("--timeout", "10m")


def resume(job, **options):
    """Starts whichever daemons are not running."""
    job.stagectl("up", *job.options, "--log", job.logs, "--resume", **options)
    job.pids = [node["pid"] for node in job.status()["nodes"]]


def once_back(function, *arguments):
    """The result of a call that gives EIO until a node has been taken back."""
    def attempt():
        try:
            return [function(*arguments)]
        except OSError as error:
            assert error.errno == errno.EIO
            return None

    return wait_until(attempt, "the node is back")[0]


def seconds_for(function, *arguments):
    began = time.monotonic()
    function(*arguments)
    return time.monotonic() - began


def refusal(agent, code, **values):
    """The name of the errno with which an agent's code fails, or None."""
    try:
        agent.do(code, **values)
    except OSError as error:
        return errno.errorcode[error.errno]
    return None


def in_the_kernel(pid):
    """Whether the process waits for a FUSE daemon's answer."""
    return "request_wait_answer" in leftovers.proc_file(pid, "wchan")
