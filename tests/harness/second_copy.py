"""Reads the names of a second copy as docs/internals/store-format.md describes them, and asks `status` about it."""

import json
import os
import struct

from harness import signals
from harness.files import opened
from harness.host import wait_until
from harness.rescue import folder

COPIES = ("--copies", 2)
ENTRIES, STAGING, CHANGES, BACKING = 2, 10, 11, 12


def partner(job, node):
    return (node + len(job.stores) // 2) % len(job.stores)


def second_folder(job, node):
    """Where the second copy of the node's first disk is."""
    return folder(job.host.path(job.stores[partner(job, node)])) / "second"


def replay(path):
    """{(table, key): value} after a journal's last batch."""
    content, records, at = path.read_bytes(), {}, 0
    while at + 16 <= len(content):
        end = at + 16 + struct.unpack_from("Q", content, at + 8)[0]
        at += 16
        while at < end <= len(content):
            verb, table, key_len, value_len = struct.unpack_from("BBHI", content, at)
            key, at = content[at + 8:at + 8 + key_len], at + 8 + key_len + value_len
            if verb == 0:
                records[table, key] = content[at - value_len:at]
            elif verb == 1:
                records.pop((table, key), None)
        at = end
    return records


def copied_records(job, node):
    return replay(second_folder(job, node) / "journal")


def copied_names(job, node):
    return {os.fsdecode(value[16:]) for (table, _), value in copied_records(job, node).items() if table == ENTRIES}


def assert_copied(job, node):
    """Compares with the node's own journal, which its first fsync begins. That lacks the tables of --backing."""
    def are_equal():
        copied = {key: value for key, value in copied_records(job, node).items() if key[0] <= STAGING}
        return copied == replay(folder(job.host.path(job.stores[node])) / "journal")

    own = job.host.path(job.mounts[node]) / f"synced by {node}"
    own.mkdir(exist_ok=True)
    with opened(own, os.O_RDONLY) as fd:
        os.fsync(fd)
    wait_until(are_equal, f"node {node} and its partner have the same records")


def is_current(job, node):
    """What the stores say of the node's second copy, without its own."""
    editions = {other: struct.unpack("10Q", (folder(job.host.path(store)) / "editions").read_bytes())
                for other, store in enumerate(job.stores) if other != node}
    floors = [floor for said in editions.values() for about, floor in zip(said[1:9:2], said[2:9:2]) if about == node]
    return editions[partner(job, node)][0] >= max([1, *floors])


def protection(job, node=0):
    """Whether the job is protected, and the state of each node's second copy; None for a node that is down."""
    status = json.loads(job.stagectl("status", job.mounts[node], "--json", status=None).stdout)
    return status["protected"], [row["second_copy"] and row["second_copy"]["state"] for row in status["nodes"]]


def await_protected(job):
    wait_until(lambda: protection(job)[0], "the job is protected")


def kill(job, *nodes):
    signals.kill(*(job.pids[node] for node in nodes))
