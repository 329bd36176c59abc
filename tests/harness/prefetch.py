"""What the tests of copies share."""

import json

from harness.host import wait_until


def copy_bytes(job):
    """By node."""
    return [node["copy_bytes"] for node in job.status()["nodes"]]


def copy_files(job):
    return [path for store in job.stores for path in store.glob("*/copies/*/*")]


def await_no_copies(job):
    wait_until(lambda: not any(copy_bytes(job)) and not copy_files(job), "the copies' space is back")


def read_counts(job, path, key):
    """One figure of the report's on reading, by node."""
    return [node["io"]["read"][path][key]
            for node in json.loads(job.stagectl("report", job.mounts[0], "--json").stdout)["nodes"]]


def remote_reads(job):
    """The bytes that programs have read from other nodes."""
    return sum(read_counts(job, "daemon", "remote_bytes"))


def everywhere(job, count):
    return dict.fromkeys(range(len(job.mounts)), count)


def bytes_read(pfs):
    """Since pfs.start_log()."""
    return sum(int(entry[-1]) for entry in pfs.log() if entry[1] == "read")
