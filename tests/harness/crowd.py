"""A split directory with names of every kind in every shard, and what must be left of it without one node."""

import os

from harness.lost_node import settle
from harness.splits import make_split

SPLIT_AT = 8
# Of so many names, some lie in each of three shards, whatever the job's hash.
MANY = 48


def split_early(monkeypatch, at=SPLIT_AT):
    monkeypatch.setenv("STAGEFS_TEST_SPLIT", str(at))


def fill(job, name):
    """Splits and fills the directory `name`. Returns {relative name: the node that made it}. Each file holds its
    name. Node 2 makes only plain files; `single*` has had a later name, which is gone, and half of `file*` an
    earlier one."""
    tops, makers = [mount / name for mount in job.mounts], {}

    def write(path, node):
        (tops[node] / path).write_text(path)
        makers[path] = node

    make_split(job, tops[1])
    for number in range(MANY):
        node = number % 2
        write(f"file{number}", node)
        if number % 4 > 1:
            os.rename(tops[node] / f"file{number}", tops[node] / "temporary")
            os.link(tops[node] / "temporary", tops[node] / f"file{number}")
            os.unlink(tops[node] / "temporary")
        write(f"third{number}", 2)
        (tops[node] / f"sub{number}").mkdir()
        write(f"sub{number}/inner", 1 - node)
        write(f"single{number}", node)
        os.link(tops[node] / f"single{number}", tops[node] / f"stale{number}")
        os.unlink(tops[node] / f"stale{number}")
    settle(job)
    return makers


def assert_survivors(files, makers, lost):
    """`files` is {relative name: text}. Only a file that has lost its one true name may lie in lost+found."""
    found = {text for name, text in files.items() if name.startswith("lost+found/")}
    placed = {name: text for name, text in files.items() if not name.startswith("lost+found/")}
    assert all(text.startswith("single") for text in found)
    assert placed == {name: name for name, node in makers.items() if node != lost and name not in found}
