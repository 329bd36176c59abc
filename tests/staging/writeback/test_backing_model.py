"""The mount's state machine on a populated backing directory with little room, which must end up equal too."""

import os
import shutil
import stat
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from harness.backing import flush
from fs.posix.test_model import NOISE, SECONDS, SET_BEFORE_NS, Machine, picks
from harness.files import CHUNK
from harness.staging import describe

EXAMPLES = 12


def populate(top):
    (top / "a/a").mkdir(parents=True)
    (top / "a/b").write_bytes(NOISE[:CHUNK + 77])
    (top / "a/a/c").write_bytes(NOISE[5:300])
    (top / "b").write_bytes(NOISE[:2 * CHUNK + 100])
    (top / "c").symlink_to("a/b")
    os.setxattr(top / "b", "user.a", b"old")
    top.chmod(0o700)


def facts(top, left_out):
    """Times are compared only where a rule has set them."""
    found = {name: entry for name, entry in describe(top).items() if name not in left_out}
    first_names = {}
    for name, entry in found.items():
        entry["mtime"] = min(entry["mtime"], SET_BEFORE_NS)
        entry["same as"] = first_names.setdefault(entry["same as"], name)
    return found


class BackedMachine(Machine):
    def __init__(self, job, home, scratch):
        RuleBasedStateMachine.__init__(self)
        self.job = job
        self.disk = Path(tempfile.mkdtemp(dir=scratch))
        self.home = home / self.disk.name
        self.mounts = [mount / self.disk.name for mount in job.mounts]
        self.handles, self.mappings, self.unsure_mtime, self.passthrough = [], [], set(), False
        populate(self.disk)
        populate(self.home)

    @initialize(shared=st.booleans())
    def start_with_something_to_work_on(self, shared):
        for node in range(3 if shared else 0):
            self.handles.append((os.open(self.disk / "b", os.O_RDWR), os.open(self.mounts[node] / "b", os.O_RDWR)))

    @rule(pick=picks)
    def flush_one(self, pick):
        name = self.name((pick, ""))
        if not any(path.is_symlink() for path in [self.disk / name, *(self.disk / name).parents]):
            flush(self.job, self.mounts[pick % 3] / name)

    @rule()
    def flush_and_compare(self):
        flush(self.job)
        held = {os.fstat(fd).st_ino for fd, _ in self.handles} | {
            os.fstat(mapping.fd).st_ino for mapping, *_ in self.mappings}
        still_open = [name for name in self.existing() if (self.disk / name).lstat().st_ino in held]
        left_out = {str(path.relative_to(self.home)) for path in self.home.rglob("*")
                    if any(map(path.is_relative_to, (self.home / name for name in still_open)))
                    or (held and path.name.startswith(".stagefs-") and stat.S_ISREG(path.lstat().st_mode))}
        assert facts(self.home, left_out) == facts(self.mounts[0], still_open)

    def teardown(self):
        self.close_everything()
        self.flush_and_compare()
        for node in range(3):
            self.compare_everything(node)
        shutil.rmtree(self.mounts[1])
        shutil.rmtree(self.disk)
        flush(self.job)
        assert os.listdir(self.home.parent) == []
        assert self.job.status()["backing"]["conflicts"] == []


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600 if SECONDS else 300)
@pytest.mark.parametrize("layout", ["auto", "stripe"])
def test_three_mounts_and_their_backing_directory_behave_like_one_local_directory(
        request, monkeypatch, start_job, home, scratch, layout):
    if layout == "stripe":
        request.getfixturevalue("relays")
        monkeypatch.setenv("STAGEFS_TEST_SPLIT", "2")
    options = settings(max_examples=EXAMPLES, stateful_step_count=60, phases=[Phase.generate], deadline=None,
                       database=None, derandomize=not SECONDS, report_multiple_bugs=False,
                       suppress_health_check=list(HealthCheck))
    end = time.monotonic() + SECONDS
    while True:
        job = start_job(3, "--backing", home, "--capacity", "8M", "--layout", layout)
        run_state_machine_as_test(lambda: BackedMachine(job, home, scratch),
                                  settings=options)
        job.down()
        if time.monotonic() >= end:
            break
