"""Calls that go by the kernel's own size of a file, and appends. No test here lets a stat() put that size right."""

import os
import signal

import pytest
from preloadkit import own_descriptors

from harness.agent import Agent, may_see_calls
from harness.files import KIB, MIB, assert_everywhere, assert_same, error_of, noise, opened
from harness.host import wait_until
from harness.signals import stopped

# `bare` is the C library without the wrappers, as a static program or io_uring would reach the kernel.
WAYS = """
import ctypes, platform, tempfile
from ctypes import c_long as long
bare = ctypes.CDLL("libc.so.6", use_errno=True)
bare.mmap.restype = ctypes.c_void_p
ALL = 1 << 20

def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "a bare call")
    return result

def drained(move):
    got, (out, into) = b"", os.pipe()
    while count := checked(move(into, ctypes.byref(long(len(got))))):
        got += os.read(out, count)
    return got

def by_sendfile(fd, size):
    return drained(lambda into, at: bare.sendfile(into, fd, at, long(16384)))

def by_splice(fd, size):
    return drained(lambda into, at: bare.splice(fd, at, into, None, long(16384), 0))

def by_copy(fd, size):
    copy = os.open(tempfile.mktemp(dir=os.path.dirname(path)), os.O_RDWR | os.O_CREAT)
    checked(bare.copy_file_range(fd, ctypes.byref(long(0)), copy, None, long(ALL), 0))
    return os.pread(copy, ALL, 0)

def by_aio(fd, size):
    setup, submit, wait = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4), "ppc64le": (227, 230, 229)}[
        platform.machine()]
    context, room, event = long(0), ctypes.create_string_buffer(ALL), (long * 4)()
    request = (long * 8)(0, 0, fd << 32, ctypes.addressof(room), ALL, size - 1)
    checked(bare.fcntl(fd, F_SETFL, os.O_DIRECT))
    checked(bare.syscall(long(setup), long(1), ctypes.byref(context)))
    checked(bare.syscall(long(submit), context, long(1), ctypes.byref(ctypes.pointer(request))))
    checked(bare.syscall(long(wait), context, long(1), long(1), event, None))
    bare.fcntl(fd, F_SETFL, 0)
    return os.pread(fd, size - 1, 0) + room.raw[:checked(event[2])]

def by_mapping(fd, size):
    return ctypes.string_at(bare.mmap(None, long(size), mmap.PROT_READ, mmap.MAP_PRIVATE, fd, long(0)), size)

def by_append(fd, size):
    mark = ctypes.create_string_buffer(b"!")
    checked(bare.pwritev2(fd, (long * 2)(ctypes.addressof(mark), 1), 1, long(0), os.RWF_APPEND))
    whole = os.pread(fd, ALL, 0)
    assert whole[-1:] == b"!"
    return whole[:-1]

def by_seeking(fd, size):
    return os.pread(fd, bare.lseek(fd, long(0), os.SEEK_END), 0)
None"""
ways = pytest.mark.parametrize("way", ["sendfile", "splice", "copy", "aio", "mapping", "append", "seeking"])
FIRST, SECOND = noise(64 * KIB), noise(70001)


def opener(agent, path, flags=os.O_RDWR):
    agent.do(WAYS)
    agent.do("(fd := os.open(path, flags | os.O_CREAT, 0o644))", path=str(path), flags=flags)
    return agent


@pytest.fixture
def plain(cleanup):
    def start():
        agent = Agent()
        cleanup.callback(agent.kill)
        return agent

    return start


def assert_sees(agent, way, data):
    assert_same(agent.do(f"by_{way}(fd, size)", size=len(data)), data)


@ways
@pytest.mark.parametrize("between", ["", "os.fstat(fd)"])
def test_a_process_sees_its_own_granted_writes(dirs, preloaded, way, between):
    writer = opener(preloaded(), dirs[0] / "f")
    writer.do(f"os.write(fd, a)\n{between}\nos.write(fd, b)", a=FIRST, b=SECOND)
    assert own_descriptors(writer.process.pid)
    assert_sees(writer, way, FIRST + SECOND)


@ways
@pytest.mark.parametrize("node, with_library", [(0, True), (1, True), (1, False)])
def test_an_open_descriptor_sees_another_s_growth(dirs, preloaded, plain, way, node, with_library):
    writer = opener(preloaded() if with_library else plain(), dirs[0] / "f")
    writer.do("os.write(fd, a)", a=FIRST)
    reader = opener(plain(), dirs[node] / "f")
    writer.do("os.write(fd, b)", b=SECOND)
    assert bool(own_descriptors(writer.process.pid)) == with_library
    assert_sees(reader, way, FIRST + SECOND)


@pytest.mark.parametrize("change, content", [
    (lambda fd: os.ftruncate(fd, 9000), FIRST[:9000]), (lambda fd: os.ftruncate(fd, 99000), FIRST.ljust(99000, b"\0")),
    (lambda fd: os.posix_fallocate(fd, 0, 99000), FIRST.ljust(99000, b"\0")),
    (lambda fd: (os.ftruncate(fd, 0), os.pwrite(fd, b"new", 0)), b"new"),
    (lambda fd: os.pwritev(fd, [b"more"], 0, os.RWF_APPEND), FIRST + b"more")],
    ids=["shrunk", "lengthened", "allocated", "rewritten", "appended"])
def test_every_change_of_size_reaches_other_nodes(dirs, plain, change, content):
    with opened(dirs[0] / "f", os.O_RDWR | os.O_CREAT) as fd:
        os.write(fd, FIRST)
        other = opener(plain(), dirs[1] / "f", os.O_RDWR | os.O_APPEND)
        change(fd)
    assert_sees(other, "copy", content)
    assert other.do("os.write(fd, b'x'), os.lseek(fd, 0, os.SEEK_CUR)") == (1, len(content) + 1)


def test_extending_writes_need_no_daemon_and_show_no_false_size(job, dirs, preloaded):
    writer = opener(preloaded(), dirs[0] / "f")
    writer.do("import termios\nos.write(fd, a)", a=FIRST)
    with stopped(job.pids[0]):
        writer.do("[os.write(fd, b'x' * 4096) for _ in range(10)]")
    size = len(FIRST) + 10 * 4096
    for call, more in [
            ("struct.unpack('i', ioctl(fd, termios.FIONREAD, bytes(4)))[0] + os.lseek(fd, 0, 1)", 0),
            ("os.sendfile(os.pipe()[1], fd, 1 << 30, 1) + os.lseek(fd, 0, 1)", 0),
            ("os.pwritev(fd, [b'a'], -1, os.RWF_APPEND) and os.lseek(fd, 0, 1)", 1),
            ("fcntl(fd, F_SETFL, os.O_APPEND) or os.write(fd, b'a') and os.lseek(fd, 0, 1)", 1)]:
        size += 8 + more
        assert writer.do(f"[os.write(fd, b'y') for _ in range(8)]\n{call}") == size, call


def test_writing_goes_on_at_the_end_after_an_append_that_the_library_did_not_see(dirs, preloaded):
    writer = opener(preloaded(), dirs[0] / "f")
    writer.do("os.write(fd, a)\nmark = ctypes.create_string_buffer(b'!')\n"
              "bare.pwritev2(fd, (long * 2)(ctypes.addressof(mark), 1), 1, long(-1), os.RWF_APPEND)", a=FIRST)
    assert writer.do("os.write(fd, b), os.lseek(fd, 0, 1)", b=SECOND)[1] == len(FIRST + b"!" + SECOND)
    assert_everywhere(dirs, "f", FIRST + b"!" + SECOND)


def test_a_mapping_ends_with_the_file_and_keeps_its_stores(dirs, preloaded):
    writer = opener(preloaded(), dirs[0] / "f")
    writer.do("os.write(fd, b)", b=SECOND)
    writer.do("view = bare.mmap(None, long(ALL), mmap.PROT_WRITE, mmap.MAP_SHARED, fd, long(0))\n"
              "view == 2 ** 64 - 1 or ctypes.memset(view, 7, len(b))")
    if writer.do("view == 2 ** 64 - 1"):
        pytest.skip("this kernel has no shared mappings of such a descriptor")
    assert writer.do("bare.msync(ctypes.c_void_p(view), long(ALL), 4)") == 0
    with pytest.raises(EOFError):
        writer.do("ctypes.string_at(view + ALL // 2, 1)")
    assert writer.process.wait() == -signal.SIGBUS
    assert_everywhere(dirs, "f", b"\7" * len(SECOND))


def test_sizes_stay_true_while_others_ask_for_them(dirs, preloaded, plain):
    writer, asker = opener(preloaded(), dirs[0] / "f"), plain()
    asker.begin("while not os.path.exists(path + '.done'):\n    assert os.stat(path).st_size < 1 << 20\n"
                "    os.close(os.open(path, os.O_RDONLY))\nNone", path=str(dirs[0] / "f"))
    assert writer.do("""sink, wrong = os.open(path + '.copy', os.O_WRONLY | os.O_CREAT), []
for at in range(1500):
    os.pwrite(fd, b'x', at)
    if bare.copy_file_range(fd, ctypes.byref(long(at)), sink, None, long(9), 0) != 1:
        wrong.append(at)
    if at % 7 == 0 and bare.lseek(fd, long(0), os.SEEK_END) != at + 1:
        wrong.append(-at)
open(path + '.done', 'w').close()
wrong""") == []
    asker.finish()


def test_tell_after_appends_in_turn(dirs):
    with open(dirs[0] / "f", "ab", buffering=0) as one, open(dirs[1] / "f", "ab", buffering=0) as other:
        for turn, file in enumerate([one, other, other, one, other], 1):
            file.write(b"12345")
            assert file.tell() == 5 * turn


APPENDS = {
    "large": (os.O_APPEND, 3 * MIB, 4, "os.write(fd, record)"),
    "many parts": (os.O_APPEND, 600, 60, "os.writev(fd, [record[:1]] * len(record))"),
    "flagged": (0, 100, 150, "os.pwritev(fd, [record], -1, os.RWF_APPEND)"),
    "large and flagged": (0, 2 * MIB + 5, 4, "os.pwritev(fd, [record], -1, os.RWF_APPEND)"),
}


@pytest.mark.parametrize("with_library", [False, True])
@pytest.mark.parametrize("kind", APPENDS)
def test_appends_of_two_nodes_at_once_stay_whole(dirs, preloaded, plain, kind, with_library):
    flags, size, count, call = APPENDS[kind]
    agents = [opener(preloaded() if with_library else plain(), top / "f", os.O_WRONLY | flags) for top in dirs]
    if not flags and not with_library and not may_see_calls(agents[0]):
        pytest.skip("this host hides a process's system calls from the daemon")
    for node, agent in enumerate(agents):
        agent.begin(f"record = letter * size\n[{call} and os.lseek(fd, 0, 1) for _ in range(count)]",
                    letter=bytes([node + 1]), size=size, count=count)
    ends = [agent.finish() for agent in agents]
    data = (dirs[0] / "f").read_bytes()
    assert sorted(data[::size]) == [1] * count + [2] * count
    assert_same(data, b"".join(bytes([letter]) * size for letter in data[::size]))
    if with_library:
        assert ends == [[(at + 1) * size for at, letter in enumerate(data[::size]) if letter == node + 1]
                        for node in range(2)]


def test_flagged_appends_that_open_the_file_each_time_lose_nothing(dirs, plain):
    agents = [plain() for _ in range(4)]
    if not may_see_calls(agents[0]):
        pytest.skip("this host hides a process's system calls from the daemon")
    for number, agent in enumerate(agents):
        agent.begin("""for turn in range(500):
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    os.pwritev(fd, [letter], 0, os.RWF_APPEND)
    os.close(fd)
    time.sleep(turn % 7 / 3000)
None""", path=str(dirs[number % 2] / "f"), letter=bytes([number]))
    for agent in agents:
        agent.finish()
    assert sorted((dirs[0] / "f").read_bytes()) == sorted([0, 1, 2, 3] * 500)


def test_rwf_noappend_writes_in_place(dirs, plain):
    (dirs[0] / "f").write_bytes(b"header body")
    agent = opener(plain(), dirs[1] / "f", os.O_WRONLY | os.O_APPEND)
    error = error_of(agent.do, "os.pwritev(fd, [b'HEADER'], 0, 0x20), os.write(fd, b'!')")
    if error == "ENOTSUP" or not may_see_calls(agent):
        pytest.skip("this host lacks the flag, or hides a process's system calls from the daemon")
    assert_everywhere(dirs, "f", b"HEADER body!")


def test_a_long_append_that_stalls_ends_short_and_is_not_split(dirs, start_job, plain):
    """Its second half comes from a mapping whose file system does not answer."""
    slow = start_job(1, "--no-passthrough")
    (slow.mounts[0] / "record").write_bytes(b"a" * 4 * MIB)
    agent = opener(plain(), dirs[0] / "f", os.O_WRONLY | os.O_APPEND)
    if not may_see_calls(agent):
        pytest.skip("this host hides a process's system calls from the daemon")
    agent.do("rest = mmap.mmap(os.open(source, os.O_RDONLY), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)\n0",
             source=str(slow.mounts[0] / "record"))
    with opened(dirs[1] / "f", os.O_WRONLY | os.O_APPEND) as fd, stopped(slow.pids[0]):
        agent.begin("os.writev(fd, [b'a' * size, rest])", size=2 * MIB)
        wait_until(lambda: os.fstat(fd).st_size, "the append has begun")
        os.write(fd, b"other")
    count = agent.finish()
    assert_everywhere(dirs, "f", b"a" * count + b"other")
