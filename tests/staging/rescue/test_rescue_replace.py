"""What a rescue finds in its way is kept, unless the new file has all of it or the user says otherwise."""

import json

import pytest

from harness import signals
from harness.host import HERE
from harness.staging import texts, write

THERE = {"same": "same", "log": "line 1\n", "newer": "a later job's", "checkpoint": "whole"}


@pytest.fixture
def stores(start_job):
    """Of a job whose daemons died while `checkpoint` was being written."""
    job = start_job(2)
    write(job.mounts[1], {"same": "same", "log": "line 1\nline 2\n", "newer": "this job's"})
    job.stagectl("out", job.mounts[1] / "same", job.directory / "drained")
    checkpoint = open(job.mounts[0] / "checkpoint", "wb", buffering=0)
    checkpoint.write(b"ha")
    signals.kill(*job.pids)
    with pytest.raises(OSError):
        checkpoint.close()
    return job.stores


def test_both_versions_are_kept_and_a_repeat_adds_nothing(stores, scratch):
    target = write(scratch / "target", THERE)
    done = HERE.stagectl("rescue", "--json", *stores, target)
    [conflict] = target.glob("newer.conflict-*")
    assert json.loads(done.stdout)["conflicts"] == 2
    assert conflict.name in done.stderr and "checkpoint.prev" in done.stderr
    expected = {"same": "same", "log": "line 1\nline 2\n", "newer": "this job's", conflict.name: "a later job's",
                "checkpoint": "ha", "checkpoint.prev": "whole"}
    assert texts(target) == expected
    assert json.loads(HERE.stagectl("rescue", "--json", *stores, target).stdout)["conflicts"] == 0
    assert texts(target) == expected


def test_an_older_prev_is_never_pushed_out(stores, scratch):
    target = write(scratch / "target", {"checkpoint": "torn", "checkpoint.prev": "whole"})
    HERE.stagectl("rescue", *stores, target)
    [conflict] = target.glob("checkpoint.conflict-*")
    assert [path.read_text() for path in (target / "checkpoint.prev", conflict)] == ["whole", "torn"]


def test_overwrite_keeps_no_copy(stores, scratch):
    target = write(scratch / "target", THERE)
    HERE.stagectl("rescue", "--overwrite", *stores, target)
    assert texts(target) == {"same": "same", "log": "line 1\nline 2\n", "newer": "this job's", "checkpoint": "ha"}
