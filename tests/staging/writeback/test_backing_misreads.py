"""A record that the database cannot read is never taken for one that is not there."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

import harness
from harness.backing import flush, shell
from harness.host import HERE, wait_until
from harness.staging import write


@pytest.fixture
def job(start_job, home, tmp_path, monkeypatch):
    library = tmp_path / "misread.so"
    HERE.run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, Path(harness.__file__).with_name("misread.c"))
    write(home, {"found/f": "found"})
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", f"{library} {os.environ.get('LD_PRELOAD', '')}".strip())
        patch.setenv("ASAN_OPTIONS", f"{os.environ['ASAN_OPTIONS']}:verify_asan_link_order=0")
        patch.setenv("STAGEFS_TEST_MISREAD", str(tmp_path))
        return start_job(2, "--backing", home)


@pytest.fixture
def unreadable(job, tmp_path):
    @contextmanager
    def while_unreadable(node, table):
        switch = tmp_path / f"{job.pids[node]}-{table}"
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()
        # The database refuses changes for a while after a failed read.
        wait_until(lambda: job.host.run("mkdir", job.mounts[node] / "probe", status=None).returncode == 0,
                   "the node takes changes again")

    return while_unreadable


def flush_until_it_works(job):
    wait_until(lambda: job.stagectl("flush", "--mount", job.mounts[0], status=None).returncode == 0, "all is written")


@pytest.mark.parametrize("node, table", [(1, "entries"), (1, "changes"), (0, "backing")])
def test_a_flush_fails_and_removes_nothing(job, unreadable, home, node, table):
    shell(job, "mkdir d; echo old > d/f", 1)
    flush(job)
    # While it is open, its name stays among the changes, however many passes run.
    with open(job.mounts[1] / "d/new", "w") as file:
        file.write("new\n")
        file.flush()
        os.rename(job.mounts[1] / "d/new", job.mounts[1] / "d/f")
        with unreadable(node, table):
            flush(job, status=1)
            assert (home / "d/f").read_text() == "old\n"
    flush_until_it_works(job)
    assert (home / "d/f").read_text() == "new\n"


def test_a_name_that_cannot_be_imported_is_not_missing(job, unreadable):
    found = job.mounts[0] / "found"
    assert found.is_dir()
    with unreadable(0, "backing"):
        for attempt in (lambda: os.stat(found / "f"), lambda: os.listdir(found)):
            with pytest.raises(OSError) as failure:
                attempt()
            assert failure.value.errno == errno.EIO
    assert (found / "f").read_text() == "found"
