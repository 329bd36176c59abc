"""However a descriptor number changes its meaning, no write lands in the wrong file."""

import platform
import resource

import pytest
from harness.preload import own_descriptors

from harness.files import assert_everywhere

CLOSE, DUP3 = {"x86_64": (3, 292), "ppc64le": (6, 316)}.get(platform.machine(), (57, 24))

# Each frees or replaces `n`. Then the library is not told who gets the number.
ENDINGS = ["os.close(n)", "libc.close_range(n, n, 0)", "libc.closefrom(n)", f"libc.syscall({CLOSE}, n)",
           "libc.syscall(436, n, n, 0)", "libc.fclose(s)", "os.dup2(other, n)", "os.dup2(other, n, False)",
           f"libc.syscall({DUP3}, other, n, 0)"]
UNSEEN = """
unseen = ctypes.CDLL("libc.so.6")
other = os.open(name, os.O_WRONLY | os.O_CREAT)
fd = os.open(path, os.O_RDWR | os.O_CREAT)
s = pointer(libc.fdopen(fd, b"r+"))
warm(fd)"""


@pytest.fixture
def agent(dirs, scratch, preloaded):
    """`fd` and the stream `s` have a grant; `other` is a file elsewhere; `unseen` is libc without the wrappers."""
    agent = preloaded()
    agent.do(UNSEEN, name=bytes(scratch / "other"), path=str(dirs[0] / "f"))
    assert len(own_descriptors(agent.process.pid)) == 1
    return agent


@pytest.mark.parametrize("ending", [*ENDINGS, "libc.freopen(name, b'w', s)"])
def test_the_program_s_number_gets_another_file(dirs, scratch, agent, ending):
    agent.do(f"n = fd\n{ending}\nunseen.dup2(other, n)\nos.write(n, b'other')")
    assert (scratch / "other").read_bytes() == b"other"
    assert not own_descriptors(agent.process.pid)
    assert_everywhere(dirs, "f", b"w")


@pytest.mark.parametrize("ending", [ending for ending in ENDINGS if "fclose" not in ending])
def test_the_library_s_number_gets_another_file(dirs, scratch, agent, ending):
    [own] = own_descriptors(agent.process.pid)
    agent.do(f"{ending}\nunseen.dup2(other, n)\n[os.write(fd, b'f') for _ in range(9)]", n=own)
    assert own_descriptors(agent.process.pid) not in ([], [own])
    agent.do("os.close(fd)\nos.write(n, b'other')")
    assert (scratch / "other").read_bytes() == b"other"
    assert_everywhere(dirs, "f", b"f" * 9)


@pytest.mark.parametrize("opening", ["os.open(name, os.O_WRONLY)", "libc.creat(name, 0o644)", "libc.dup(other)",
                                     "fcntl(other, F_DUPFD, 0)", "libc.fileno(stream(name, b'w'))",
                                     "libc.__openat_2(-100, name, os.O_WRONLY)"])
def test_a_number_that_was_closed_unseen_is_handed_out_again(dirs, scratch, agent, opening):
    assert agent.do(f"unseen.close(fd)\n{opening} == fd, os.write(fd, b'other')") == (True, 5)
    assert (scratch / "other").read_bytes() == b"other"
    assert_everywhere(dirs, "f", b"w")


@pytest.mark.parametrize("call", ["os.write(fd, b'other')", "os.pwrite(fd, b'other', 0)"])
@pytest.mark.parametrize("on_mount", [False, True])
def test_a_number_that_is_closed_and_opened_unseen(dirs, scratch, agent, on_mount, call):
    other = (dirs[0] if on_mount else scratch) / "other"
    assert agent.do(f"unseen.close(fd)\nunseen.creat(name, 0o644) == fd, {call}", name=bytes(other)) == (True, 5)
    assert other.read_bytes() == b"other"
    assert_everywhere(dirs, "f", b"w")


def test_the_same_file_opened_unseen_has_its_new_rights(dirs, agent):
    assert agent.do("unseen.close(fd)\nunseen.open(path.encode(), os.O_RDONLY) == fd, libc.write(fd, b'x', 1)") == (
        True, -1)
    assert_everywhere(dirs, "f", b"w")


@pytest.mark.parametrize("options", [["--no-passthrough"], ["--layout", "local"]])
def test_fast_paths_give_way_when_the_daemon_is_short_of_descriptors(start_job, preloaded, options):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    job = start_job(2, *options)
    resource.prlimit(job.pids[0], resource.RLIMIT_NOFILE, (128, 128))
    agent = preloaded()
    agent.do("resource.setrlimit(resource.RLIMIT_NOFILE, limits)\n"
             "fds = [os.open(f'{top}/{n}', os.O_RDWR | os.O_CREAT, 0o644) for n in range(150)]\n"
             "[os.write(fd, b'x' * 65536) for fd in fds]", top=job.mounts[0], limits=limits)
    assert {path.read_bytes() for path in job.mounts[1].iterdir()} == {b"x" * 65536}
    assert own_descriptors(agent.process.pid) or "local" in options


@pytest.mark.slow
def test_mappings_leave_the_daemon_descriptors(start_job, preloaded):
    """Beyond 64 MiB, the twins of each mapped file would like a file of their own."""
    job = start_job(1, "--no-passthrough")
    resource.prlimit(job.pids[0], resource.RLIMIT_NOFILE, (128, 128))
    agent = preloaded()
    agent.do("""maps = []
for n, size in enumerate([64 << 20] + [4096] * 150):
    with open(f'{top}/{n}', 'w+b', 0) as file:
        file.write(b'x' * size)
        maps.append(mmap.mmap(file.fileno(), 0))
        maps[-1].find(b'y')
        maps[-1][0] = ord('y')
[pages.flush() for pages in maps]""", top=job.mounts[0])
    assert {(job.mounts[0] / str(n)).read_bytes()[:2] for n in range(1, 151)} == {b"yx"}


def test_own_descriptors_are_high_and_end_at_exec(agent):
    [own] = own_descriptors(agent.process.pid)
    assert own >= 768 and agent.do("os.get_inheritable(own)", own=own) is False


def test_a_program_can_open_as_many_files_as_without_the_library(dirs, preloaded):
    agent = preloaded()
    count = """
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
fds = []
try:
    while True:
        fds.append(os.open(f"{top}/{len(fds)}", os.O_RDWR | os.O_CREAT))
        warm(fds[-1])
except OSError:
    [os.close(fd) for fd in fds]
len(fds)"""
    assert agent.do(count, top=dirs[0]) == agent.do(count, top=dirs[0].parents[1]) > 30
    assert {path.read_bytes() for path in dirs[1].iterdir()} == {b"w"}
