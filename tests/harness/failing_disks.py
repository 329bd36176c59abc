"""A job whose first node has a disk that can fail, and what must hold whatever the failure."""

import os
import signal
from pathlib import Path

from harness import leftovers
from harness.files import MIB, assert_same, error_of, noise, opened
from harness.host import wait_until
from harness.job import Job
from harness.namespaces import Namespace

RESULTS = {"small": noise(5000, 1), "large": noise(3 * MIB + 7, 2), "sub/deep": noise(70_000, 3)}


class Rig:
    def __init__(self, directory, make_disk, options, cleanup, locks_pages=True):
        self.host = Namespace()
        cleanup.callback(self.host.close)
        if not locks_pages:
            self.host.prefix += ["prlimit", "--memlock=0"]
        self.disk = make_disk(self.host, directory / "disk")
        cleanup.callback(self.disk.close)
        self.job = Job(directory / "job", 2, options, self.host)
        self.job.stores[0].rmdir()
        self.job.stores[0].symlink_to(self.disk.path)
        cleanup.callback(self.close)
        self.mounts = [self.host.path(mount) for mount in self.job.mounts]
        self.target = directory / "saved"
        self.seen_refuges = set()

    @property
    def store(self):
        [folder] = {path.parent for path in self.disk.outside.rglob("meta.db")}
        return folder

    def part_of(self, name):
        [path] = self.store.glob(f"data/*/{(self.mounts[0] / name).stat().st_ino:x}")
        return path

    def refuges(self):
        """The files in /dev/shm that node 0 has mapped."""
        lines = leftovers.proc_file(self.job.pids[0], "maps").splitlines()
        found = {Path(line.split()[5]) for line in lines if " /dev/shm/stagefs-" in line}
        self.seen_refuges |= found
        return found

    def disk_state(self):
        """What `status` says of node 0's disk."""
        return self.job.status(status=None)["nodes"][0]["disk"]

    def write_results(self):
        (self.mounts[0] / "results/sub").mkdir(parents=True)
        (self.mounts[0] / "doomed").write_bytes(noise(2 * MIB))
        for name, data in RESULTS.items():
            (self.mounts[0] / "results" / name).write_bytes(data)

    def check_results(self, top):
        for name, data in RESULTS.items():
            assert_same((top / name).read_bytes(), data, name)

    def check_removal_and_stage_out(self):
        for mount in self.mounts:
            self.check_results(mount / "results")
        self.job.stagectl("out", self.job.mounts[1] / "results", self.target)
        self.check_results(self.target)
        (self.mounts[1] / "doomed").unlink()
        assert "doomed" not in os.listdir(self.mounts[0])
        assert all(map(leftovers.alive, self.job.pids))

    def check_recovery(self):
        wait_until(lambda: not error_of(write_durably, self.mounts[0] / "later", noise(2 * MIB, 4)), "writes work")
        assert_same((self.mounts[1] / "later").read_bytes(), noise(2 * MIB, 4))
        wait_until(lambda: not self.disk_state()["error"], "status shows no fault")
        assert not self.refuges() and not any(path.exists() for path in self.seen_refuges)

    def kill(self):
        for pid in self.job.pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not self.job.running(), "the daemons have died")

    def close(self):
        """A broken disk keeps its files, so `down` may fail; but it must end the daemons and free their memory."""
        try:
            if self.job.running():
                self.refuges()
                self.job.down("--discard", status=None)
                assert not any(path.exists() for path in self.seen_refuges)
        finally:
            self.job.destroy()
            reports = leftovers.sanitizer_reports(self.job.logs)
            assert not reports, "\n".join(reports)


def write_durably(path, data):
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
        while data:
            data = data[os.write(fd, data):]
        os.fsync(fd)
