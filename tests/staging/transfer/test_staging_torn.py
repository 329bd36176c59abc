"""Which files count as closed in good order, seen by what `out` does with their last whole version."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness.host import HERE
from harness.job import Job
from harness.staging import texts, write

PRELUDE = "import ctypes, mmap, os, signal, subprocess, sys, threading, time\ndie = lambda: os.kill(os.getpid(), 9)\n"
OPEN = "fd = os.open('ck', os.O_RDWR | os.O_TRUNC); "
WRITE = OPEN + "os.write(fd, b'new'); "
MAP = (OPEN + "os.ftruncate(fd, 3); libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p; "
       "at = libc.mmap(None, 3, 3, mmap.MAP_SHARED, fd, 0); os.close(fd); ctypes.memmove(at, b'new', 3); ")
MAP_IN_THREAD = (f"thread = threading.Thread(target=exec, args=({MAP!r}, globals())); thread.start(); thread.join()\n"
                 "while len(os.listdir('/proc/self/task')) > 1: time.sleep(0.001)\n"
                 "ctypes.memmove(at, b'N', 1); ")
KILLED = "if not os.fork():\n " + WRITE + "die()\nos.wait()\n"

TORN = {
    "killed": WRITE + "die()",
    "killed before it wrote": OPEN + "die()",
    "failed with the file open": WRITE + "os._exit(3)",
    "killed with threads": WRITE + "threading.Thread(target=signal.pause).start(); die()",
    "renamed": KILLED.replace("'ck', ", "'tmp', os.O_CREAT | ") + "os.rename('tmp', 'ck')",
    "its parent holds the descriptor": OPEN + "subprocess.run('echo new; kill -9 $$', shell=True, stdout=fd)",
    "the same, before it wrote": OPEN + "subprocess.run('kill -9 $$', shell=True, stdout=fd)",
    "the parent is killed between writers": OPEN + "subprocess.run(['echo', 'new'], stdout=fd); die()",
    "only a mapping is left": MAP + "[open('ck').close() or time.sleep(0.2) for _ in range(3)]; "
                                    "ctypes.memmove(at, b'N', 1); die()",
    "a thread's mapping is left": MAP_IN_THREAD + "[open('ck').close() or time.sleep(0.2) for _ in range(3)]; "
                                                  "ctypes.memmove(at, b'M', 1); die()",
    "appended to later": KILLED + "open('ck', 'a').write('er')",
    "patched later": KILLED + "open('ck', 'r+').write('N')",
}
WHOLE = {
    "closed, and then killed": WRITE + "os.close(fd); die()",
    "exits with the file open": WRITE + "os._exit(0)",
    "exits with threads": WRITE + "threading.Thread(target=signal.pause).start(); os._exit(0)",
    "closed by exec": WRITE + "os.execvp('false', ['false'])",
    "emptied": OPEN + "os.close(fd)",
    "unmapped": MAP + "libc.munmap(ctypes.c_void_p(at), 3)",
    "truncated and written again": KILLED + "open('ck', 'w').write('newer')",
    "written again in place": KILLED + "open('ck', 'r+').write('NEW')",
    "a child that only inherited it is killed": WRITE + "os.fork() or die(); os.wait()",
}


@pytest.fixture(scope="module",
                params=["direct_io", pytest.param("passthrough", marks=pytest.mark.root("for FUSE passthrough"))])
def pair(request, pytestconfig, nothing_left_behind):
    """A two-node job whose writes take that way."""
    options = ["--layout", "local"] if request.param == "passthrough" else ["--no-passthrough"]
    job = Job(Path(tempfile.mkdtemp(prefix="", dir=pytestconfig.run_root)), 2, options)
    try:
        if job.up().status()["nodes"][0]["data_path"] != request.param:
            pytest.skip("passthrough is not to be had")
        job.kind = request.param
        yield job
    finally:
        job.close()


@pytest.fixture
def bb(pair):
    return Path(tempfile.mkdtemp(prefix="", dir=pair.mounts[1]))


def out_after(script, mount, target, launcher=()):
    """Saves a whole checkpoint, runs the script on it, and saves it again. Returns what `out` said."""
    write(mount, {"ck": "whole"})
    HERE.stagectl("out", mount / "ck", target / "ck")
    words = [*launcher, sys.executable, "-Sc", PRELUDE + script]
    assert not subprocess.run(words, cwd=mount, capture_output=True).stderr
    return HERE.stagectl("out", mount / "ck", target / "ck").stderr


@pytest.mark.parametrize("case", TORN)
def test_a_torn_file_keeps_its_last_whole_version(bb, scratch, case):
    said = out_after(TORN[case], bb, scratch)
    assert "not closed in good order" in said and "as ck.prev" in said
    assert texts(scratch) == {**texts(bb), "ck.prev": "whole"}


@pytest.mark.parametrize("case", WHOLE)
def test_a_whole_file_replaces_its_own_last_version(pair, bb, scratch, case):
    # With passthrough nobody sees who writes what, so the old version is kept to be safe.
    in_doubt = pair.kind == "passthrough" and ("inherited" in case or "in place" in case)
    assert ("warning" in out_after(WHOLE[case], bb, scratch)) == in_doubt
    assert texts(scratch) == texts(bb) | ({"ck.prev": "whole"} if in_doubt else {})


@pytest.mark.parametrize("pair", ["direct_io"], indirect=True)
def test_a_thread_that_has_mapped_a_file_may_end(bb, scratch):
    script = MAP_IN_THREAD + "at = ctypes.c_void_p(at); libc.msync(at, 3, 4); libc.munmap(at, 3)"
    assert "warning" not in out_after(script, bb, scratch)
    assert texts(scratch) == {"ck": "New"}


def test_a_file_that_went_out_while_open_is_still_the_jobs_work_after_a_stage_in(bb, scratch):
    with open(bb / "log", "wb", buffering=0) as log:
        log.write(b"result")
        HERE.stagectl("out", bb, scratch)
    HERE.stagectl("in", scratch, bb)
    (scratch / "log").write_text("someone else's")
    HERE.stagectl("out", bb, scratch)
    assert sorted(texts(scratch).values()) == ["result", "someone else's"]


@pytest.mark.parametrize("end, kept", [("die()", {"ck.prev": "whole"}), ("os._exit(0)", {})])
def test_a_writer_with_the_preload_library(bb, scratch, end, kept):
    script = OPEN + "[os.write(fd, b'new' * 4096) for _ in range(64)]; " + end
    out_after(script, bb, scratch, [HERE.programs["stagectl"], "exec"])
    assert texts(scratch) == {**texts(bb), **kept}
