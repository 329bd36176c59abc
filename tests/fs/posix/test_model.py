"""Random calls go to a random node's mount and to a plain directory. Every result and errno must be the same.

Only the rules that look at attributes call stat on a mount: that would bring its kernel's size of a file up to date.
By default a few fixed examples run. STAGEFS_TEST_MODEL_SECONDS=N tries new ones for N seconds on each kind of job.
"""

import errno
import os
import shutil
import stat
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from harness import files, kernel_io
from harness.files import CHUNK, assert_same
from harness.host import HERE, SOURCE
from harness.splits import count_splits
from harness.trees import QUIET_S

SECONDS = float(os.environ.get("STAGEFS_TEST_MODEL_SECONDS", 0))
NOISE = files.noise(2 * CHUNK + 256)
# A time before this was set by a rule; a later one came from the clock.
SET_BEFORE_NS = 10**18
MAPPED_BYTES = 6 * CHUNK

nodes = st.integers(0, 2)
picks = st.integers(0, 255)
# Something that exists, or a name below it. One number stands for each choice, since drawing is the slow part.
old_paths = st.tuples(picks, st.sampled_from(["", "", "", "", "", "/a"]))
new_paths = st.tuples(picks, st.sampled_from(["/a", "/b", "/c", ""]))
offsets = st.sampled_from([max(0, chunk * CHUNK + off) for chunk in range(4) for off in (0, -3, 1, 100, 4095, 70001)])
lengths = st.sampled_from([1, 2, 7, 7, 100, 100, 4096, 4097, 70000, CHUNK + 5])
modes = st.sampled_from([0o700, 0o755, 0o741, 0o1777])
open_flags = st.sampled_from([access | extra for access in (os.O_RDWR, os.O_RDONLY, os.O_WRONLY) for extra in (
    0, os.O_CREAT, os.O_CREAT | os.O_EXCL, os.O_APPEND, os.O_NOFOLLOW, os.O_CREAT | os.O_TRUNC)
    if access != os.O_RDONLY or not extra & os.O_TRUNC])
xattr_names = st.sampled_from(["user.a", "user.b"])
readers = st.sampled_from([os.pread, os.pread, kernel_io.aio_read, kernel_io.sendfile_read, kernel_io.splice_read])
writers = st.sampled_from([os.pwrite, os.pwrite, os.pwrite, kernel_io.aio_write, kernel_io.splice_write])
with_open_file = precondition(lambda self: self.handles)
with_mapping = precondition(lambda self: self.mappings)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


class Machine(RuleBasedStateMachine):
    def __init__(self, dirs, scratch, passthrough=False):
        super().__init__()
        self.passthrough = passthrough
        self.disk = Path(tempfile.mkdtemp(dir=scratch))
        self.mounts = [directory / self.disk.name for directory in dirs]
        self.mounts[0].mkdir(0o700)
        self.handles = []  # (on the disk, on a mount)
        self.mappings = []  # the same
        # By the disk's inode: files that a call touched which need not move it.
        self.unsure_mtime = set()
        self.has_rested = False

    def existing(self, directory=""):
        for entry in sorted(os.scandir(f"{self.disk}/{directory}"), key=lambda entry: entry.name):
            yield f"{directory}{entry.name}"
            if entry.is_dir(follow_symlinks=False):
                yield from self.existing(f"{directory}{entry.name}/")

    def name(self, path):
        pick, suffix = path
        names = list(self.existing())
        if suffix and pick % 8:
            names = ["."] + [name for name in names if (self.disk / name).is_dir()]
        return (names[pick % len(names)] if names else "a") + suffix

    def same(self, got, wanted):
        if isinstance(got, os.stat_result) and isinstance(wanted, os.stat_result):
            got, wanted = (self.facts(info, wanted.st_ino) for info in (got, wanted))
        if isinstance(got, bytes) and isinstance(wanted, bytes):
            assert_same(got, wanted)
        assert got == wanted

    def facts(self, info, disk_inode):
        facts = {"mode": stat.filemode(info.st_mode), "links": info.st_nlink}
        if not stat.S_ISDIR(info.st_mode):
            facts["size"] = info.st_size
            if disk_inode not in self.unsure_mtime:
                facts["mtime"] = min(info.st_mtime_ns, SET_BEFORE_NS)
        return facts

    def by_name(self, node, function, *paths):
        names = [self.name(path) for path in paths]
        wanted = outcome(function, *(f"{self.disk}/{name}" for name in names))
        self.same(outcome(function, *(f"{self.mounts[node]}/{name}" for name in names)), wanted)

    def by_handle(self, pick, function, changes=False):
        on_disk, on_mount = self.handles[pick % len(self.handles)]
        if changes:
            self.unsure_mtime.add(os.fstat(on_disk).st_ino)
        self.same(outcome(function, on_mount), outcome(function, on_disk))

    def see_passthrough_writes(self):
        """Other nodes' kernels hear of them at a close."""
        if self.passthrough:
            for fd in [fd for _, fd in self.handles] + [mapping.fd for _, mapping, _ in self.mappings]:
                os.close(os.dup(fd))

    def unsure_of(self, path):
        return getattr(outcome(os.stat, self.disk / self.name(path)), "st_ino", None)

    @initialize(home=nodes, shared=st.booleans(), mapped=st.booleans())
    def start_with_something_to_work_on(self, home, shared, mapped):
        for top in (self.disk, self.mounts[(home + 1) % 3]):
            (top / "a").mkdir()
        for top in (self.disk, self.mounts[home]):
            (top / "b").write_bytes(NOISE[:5000])
        for node in range(3 if shared else 0):
            self.handles.append((os.open(self.disk / "b", os.O_RDWR), os.open(self.mounts[node] / "b", os.O_RDWR)))
            if mapped:
                self.map(node, True)

    @rule(node=nodes, path=new_paths, mode=modes)
    def mkdir(self, node, path, mode):
        self.by_name(node, lambda name: os.mkdir(name, mode), path)

    @rule(node=nodes, path=new_paths, to=st.sampled_from(["a", "b", "a/a", "c"]))
    def symlink(self, node, path, to):
        self.by_name(node, lambda name: os.symlink(to, name), path)

    @rule(node=nodes, old=old_paths, new=new_paths)
    def link(self, node, old, new):
        self.by_name(node, lambda *names: os.link(*names, follow_symlinks=False), old, new)

    @rule(node=nodes, path=old_paths, remove=st.sampled_from([os.unlink, os.rmdir]))
    def remove(self, node, path, remove):
        self.by_name(node, remove, path)

    @rule(node=nodes, old=old_paths, new=new_paths,
          flags=st.sampled_from([0, 0, files.RENAME_NOREPLACE, files.RENAME_EXCHANGE]))
    def rename(self, node, old, new, flags):
        self.by_name(node, lambda *names: files.renameat2(*names, flags), old, new)

    @rule(node=nodes, path=old_paths, mode=modes)
    def chmod(self, node, path, mode):
        self.by_name(node, lambda name: os.chmod(name, mode), path)

    @rule(node=nodes, path=old_paths, time_ns=st.sampled_from([1, 10**17 + 3, 10**16]))
    def utime(self, node, path, time_ns):
        self.by_name(node, lambda name: os.utime(name, ns=(time_ns, time_ns)), path)
        self.unsure_mtime.discard(self.unsure_of(path))

    @rule(node=nodes, path=old_paths, size=offsets)
    def truncate(self, node, path, size):
        self.unsure_mtime.add(self.unsure_of(path))
        self.by_name(node, lambda name: os.truncate(name, size), path)

    @rule(node=nodes, path=old_paths, key=xattr_names, length=st.sampled_from([None, 0, 3, 500]),
          flags=st.sampled_from([0, os.XATTR_CREATE, os.XATTR_REPLACE]))
    def change_xattr(self, node, path, key, length, flags):
        if length is None:
            self.by_name(node, lambda name: os.removexattr(name, key), path)
        else:
            self.by_name(node, lambda name: os.setxattr(name, key, NOISE[:length], flags), path)

    @rule(node=nodes, path=old_paths)
    def look_at_name(self, node, path):
        for look in (os.lstat, os.stat, os.readlink, lambda name: sorted(os.listdir(name)),
                     lambda name: {key: os.getxattr(name, key) for key in os.listxattr(name)},
                     lambda name: Path(name).read_bytes()):
            self.by_name(node, look, path)

    def look_at_tree(self, node, names):
        for name in names:
            for look in (os.lstat, lambda name: sorted(os.listdir(name))):
                self.same(outcome(look, f"{self.mounts[node]}/{name}"), outcome(look, f"{self.disk}/{name}"))

    @rule(reader=nodes, writer=nodes, old=old_paths, new=new_paths, rests=st.sampled_from([False] * 11 + [True]),
          verb=st.sampled_from(["mkdir", "symlink", "link", "remove", "rename", "chmod", "truncate"]))
    def look_change_and_look_again(self, reader, writer, old, new, rests, verb):
        names = {".", *(name for path in (old, new) for name in (self.name(path), os.path.dirname(self.name(path))))}
        for _ in range(2 * (rests and not self.has_rested)):
            time.sleep(QUIET_S)
            self.look_at_tree(reader, sorted(names))
            self.has_rested = True
        self.look_at_tree(reader, sorted(names))
        arguments = {"mkdir": (new, 0o755), "symlink": (new, "a"), "link": (old, new), "remove": (old, os.unlink),
                     "rename": (old, new, 0), "chmod": (old, 0o741), "truncate": (old, 100)}
        getattr(self, verb)(writer, *arguments[verb])
        self.look_at_tree(reader, sorted(names))

    @rule(node=nodes, path=st.one_of(old_paths, new_paths), flags=open_flags)
    def open(self, node, path, flags):
        name = self.name(path)
        pair = tuple(outcome(os.open, f"{top}/{name}", flags, 0o640) for top in (self.disk, self.mounts[node]))
        if all(isinstance(fd, int) for fd in pair) and stat.S_ISREG(os.fstat(pair[0]).st_mode):
            self.handles.append(pair)
        else:
            errors = [os.close(fd) if isinstance(fd, int) else fd for fd in pair]
            self.same(errors[1], errors[0])

    @rule(reader=nodes, writer=nodes, pick=picks, offset=offsets, length=lengths, seed=picks, read=readers,
          verb=st.sampled_from(["write", "write", "store", "punch", "truncate"]), stays_open=st.booleans())
    def read_change_and_read_again(self, reader, writer, pick, offset, length, seed, read, verb, stays_open):
        """The time is put back, since a new one would have the reader's kernel drop its pages by itself."""
        names = [name for name in self.existing() if stat.S_ISREG((self.disk / name).lstat().st_mode)]
        if not names:
            return
        name = names[pick % len(names)]
        offset %= (self.disk / name).stat().st_size + 1

        def begin(node, flags):
            self.handles.append(tuple(os.open(top / name, flags) for top in (self.disk, self.mounts[node])))
            self.map(-1, flags == os.O_RDWR)

        def end():
            self.unmap(-1)
            self.close(-1)

        def look():
            self.load(-1, offset, length)
            self.by_handle(-1, lambda fd: os.utime(fd, ns=(1, 1)))
            self.read(-1, offset, length, read)

        begin(reader, os.O_RDONLY)
        look()
        if not stays_open:
            end()
        begin(writer, os.O_RDWR)
        {"write": lambda: self.write(-1, offset, length, seed), "store": lambda: self.store([-1], offset, length, seed),
         "punch": lambda: self.fallocate(-1, offset, length, files.PUNCH_HOLE),
         "truncate": lambda: self.ftruncate(-1, offset)}[verb]()
        self.by_handle(-1, lambda fd: os.utime(fd, ns=(1, 1)))
        end()
        if not stays_open:
            begin(reader, os.O_RDONLY)
        look()
        end()

    @with_open_file
    @rule(pick=picks)
    def close(self, pick):
        for fd in self.handles.pop(pick % len(self.handles)):
            os.close(fd)

    @with_open_file
    @rule(pick=picks, offset=offsets, length=lengths, seed=picks, write=writers)
    def write(self, pick, offset, length, seed, write=os.pwrite):
        self.by_handle(pick, lambda fd: write(fd, NOISE[seed:seed + length], offset))

    @with_open_file
    @rule(pick=picks, offset=offsets, length=lengths, seed=picks, reader=picks, read=readers)
    def write_and_read_back(self, pick, offset, length, seed, reader, read):
        self.write(pick, offset, length, seed)
        self.read(reader, max(0, offset - 2), length + 4, read)

    @with_open_file
    @rule(pick=picks, offset=offsets, length=lengths, read=readers)
    def read(self, pick, offset, length, read=os.pread):
        if read is not os.pread:
            self.see_passthrough_writes()
        self.by_handle(pick, lambda fd: read(fd, length, offset))

    @with_open_file
    @rule(pick=picks, length=lengths, seed=picks, flags=st.sampled_from([0, os.RWF_APPEND]))
    def write_on(self, pick, length, seed, flags):
        """At the descriptor's offset, or with O_APPEND or RWF_APPEND at the end."""
        data = NOISE[seed:seed + length]
        self.by_handle(pick, lambda fd: os.pwritev(fd, [data], -1, flags) if flags else os.write(fd, data))
        self.by_handle(pick, lambda fd: os.lseek(fd, 0, os.SEEK_CUR))

    @with_open_file
    @rule(source=picks, into=picks, start=offsets, offset=offsets, length=lengths)
    def copy_file_range(self, source, into, start, offset, length):
        disk, mount = zip(*(self.handles[pick % len(self.handles)] for pick in (source, into)))
        nodes = {os.readlink(f"/proc/self/fd/{fd}").split(self.disk.name)[0] for fd in mount}
        self.see_passthrough_writes()
        # Between two mounts the kernel refuses; and within one file, what a first call copies changes the second.
        if len(nodes) == 1 and (not os.path.sameopenfile(*disk) or offset + length <= start):
            self.same(*(outcome(kernel_io.copy_range, *fds, length, start, offset) for fds in (mount, disk)))

    @with_open_file
    @rule(pick=picks, writable=st.booleans())
    def map(self, pick, writable):
        pair = [outcome(kernel_io.Mapping, fd, MAPPED_BYTES, writable) for fd in self.handles[pick % len(self.handles)]]
        if isinstance(pair[0], str) or isinstance(pair[1], str):
            self.same(pair[1], pair[0])
        else:
            self.mappings.append((*pair, writable))

    @with_mapping
    @rule(pick=picks)
    def unmap(self, pick):
        for mapping in self.mappings.pop(pick % len(self.mappings))[:2]:
            mapping.close()

    @with_mapping
    @rule(pick=picks, offset=offsets, length=lengths)
    def load(self, pick, offset, length):
        on_disk, on_mount, _ = self.mappings[pick % len(self.mappings)]
        self.see_passthrough_writes()
        self.same(on_mount.load(length, offset), on_disk.load(length, offset))

    @with_mapping
    @rule(chosen=st.lists(picks, min_size=1, max_size=3), offset=offsets, length=lengths, seed=picks)
    def store(self, chosen, offset, length, seed):
        """Each stores beside the one before, and only then are they synced."""
        chosen = [mapping[:2] for pick in chosen if (mapping := self.mappings[pick % len(self.mappings)])[2]]
        self.see_passthrough_writes()
        for at, (on_disk, on_mount) in enumerate(chosen):
            info, start = os.fstat(on_disk.fd), offset + at * length
            self.unsure_mtime.add(info.st_ino)
            for mapping in (on_disk, on_mount):
                mapping.store(NOISE[seed:seed + min(length, max(0, min(info.st_size, MAPPED_BYTES) - start))], start)
        for _, on_mount in chosen:
            on_mount.sync()

    @with_open_file
    @rule(pick=picks, size=offsets)
    def ftruncate(self, pick, size):
        self.by_handle(pick, lambda fd: os.ftruncate(fd, size), changes=True)

    @with_open_file
    @rule(pick=picks, offset=offsets, length=lengths,
          mode=st.sampled_from([0, files.KEEP_SIZE, files.PUNCH_HOLE, files.ZERO_RANGE]))
    def fallocate(self, pick, offset, length, mode):
        self.by_handle(pick, lambda fd: files.fallocate(fd, mode, offset, length), changes=True)

    @with_open_file
    @rule(pick=picks)
    def look_at_handle(self, pick):
        self.by_handle(pick, os.fstat)
        self.by_handle(pick, lambda fd: os.lseek(fd, 0, os.SEEK_END))

    @rule(node=nodes)
    def compare_everything(self, node):
        assert files.snapshot(self.mounts[node]) == files.snapshot(self.disk)
        for pick in range(len(self.handles)):
            self.look_at_handle(pick)

    def close_everything(self):
        while self.mappings:
            self.unmap(0)
        while self.handles:
            self.close(0)

    def teardown(self):
        self.close_everything()
        for node in range(3):
            self.compare_everything(node)
        shutil.rmtree(self.mounts[1])
        shutil.rmtree(self.disk)


def run_machine(dirs, scratch, kind, examples):
    # Shrinking can take minutes, so only a run that asked for time does it.
    phases = [Phase.generate, Phase.shrink] if SECONDS else [Phase.generate]
    options = settings(max_examples=examples, stateful_step_count=60, derandomize=not SECONDS, phases=phases,
                       deadline=None, database=None, report_multiple_bugs=False,
                       suppress_health_check=list(HealthCheck))
    end = time.monotonic() + SECONDS
    while True:
        run_state_machine_as_test(lambda: Machine(dirs, scratch, "passthrough" in kind), settings=options)
        if time.monotonic() >= end:
            break


@pytest.mark.timeout(SECONDS + 600 if SECONDS else 120)
def test_three_mounts_behave_like_one_local_directory(job, dirs, scratch):
    run_machine(dirs, scratch, job.kind, 40)


@pytest.mark.medium
@pytest.mark.timeout(SECONDS + 600 if SECONDS else 120)
def test_they_do_so_while_directories_split(start_job, scratch, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_SPLIT", "2")
    job = start_job(3, "--no-passthrough")
    run_machine(job.mounts, scratch, "daemon", 20)
    assert count_splits(job) > 1


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600 if SECONDS else 120)
def test_they_do_so_under_exec(job, dirs, scratch):
    HERE.stagectl("exec", sys.executable, __file__, job.kind, scratch, *dirs, cwd=scratch,
                  env={"PYTHONPATH": str(SOURCE / "tests"), "STAGEFS_TEST_PRELOAD_EAGER": "1"})


@pytest.mark.medium
@pytest.mark.timeout(SECONDS + 600 if SECONDS else 120)
def test_they_do_so_through_relays(start_job, relays, scratch):
    run_machine(start_job(3, "--no-passthrough").mounts, scratch, "daemon", 15)


if __name__ == "__main__":
    run_machine([Path(name) for name in sys.argv[3:]], sys.argv[2], sys.argv[1], 12)
