"""Reads and writes skip the daemon, and still give what the mount would."""

import errno
import fcntl
import os
import random
import select
import signal

import pytest
from harness.preload import PROGRAMS, own_descriptors

from harness.files import CHUNK, KIB, MIB, assert_everywhere, assert_same, noise, opened
from harness.host import HERE, SOURCE, run, stagectl, wait_until
from harness.signals import stopped

# Each puts b"ab" at offset 2, or gets two bytes from there. The descriptor's offset is 2.
WRITES = [f"libc.{call}" for call in (
    "write(fd, b'ab', 2)", "pwrite(fd, b'ab', 2, long(2))", "pwrite64(fd, b'ab', 2, long(2))", "writev(fd, out, 2)",
    "pwritev(fd, out, 2, long(2))", "pwritev64(fd, out, 2, long(2))", "pwritev2(fd, out, 2, long(-1), 0)",
    "pwritev64v2(fd, out, 2, long(2), 0)")]
READS = [f"libc.{call}" for call in (
    "read(fd, room, 2)", "pread(fd, room, 2, long(2))", "pread64(fd, room, 2, long(2))", "readv(fd, back, 2)",
    "preadv(fd, back, 2, long(2))", "preadv64(fd, back, 2, long(2))", "preadv2(fd, back, 2, long(2), 0)",
    "preadv64v2(fd, back, 2, long(-1), 0)", "__read_chk(fd, room, 2, 2)", "__pread_chk(fd, room, 2, long(2), 2)",
    "__pread64_chk(fd, room, 2, long(2), 2)")]
VECTORS = """
room, letters = ctypes.create_string_buffer(2), ctypes.create_string_buffer(b"ab")
out, back = [(long * 4)(ctypes.addressof(b), 1, ctypes.addressof(b) + 1, 1) for b in (letters, room)]
os.pread(fd, 1, 0)"""


def at_once(agent, code, **values):
    """Like agent.do(), for lines that must not wait for a stopped daemon."""
    agent.begin(code, **values)
    assert select.select([agent.process.stdout], [], [], 10)[0], f"this went to the daemon: {code}"
    return agent.finish()


def test_every_form_of_call_works_while_the_daemon_is_stopped(job, dirs, preloaded):
    agent = preloaded(dirs[0] / "f")
    agent.do(VECTORS)
    with stopped(job.pids[0]):
        for write, read in zip(WRITES * 2, READS):
            for call in write, read:
                moves = "long(2)" not in call
                before = "os.pwrite(fd, b'....', 0)" if call is write else "room.raw = b'??'"
                assert at_once(agent, f"{before}\nos.lseek(fd, 2, 0)\nctypes.set_errno(77)\n"
                               f"{call}, ctypes.get_errno(), os.lseek(fd, 0, 1)") == (2, 77, 4 if moves else 2), call
            assert at_once(agent, "room.raw") == b"ab", (write, read)
    assert_everywhere(dirs, "f", b"..ab")


def test_streams_work_while_the_daemon_is_stopped(job, dirs, preloaded):
    agent, data = preloaded(), noise(300 * KIB)
    agent.do("s = stream(path, b'w+')\nwarm(libc.fileno(s))\nlibc.fputc(0, s)\nlibc.rewind(s)\n"
             "os.pread(libc.fileno(s), 1, 0)", path=str(dirs[0] / "f"))
    with stopped(job.pids[0]):
        assert at_once(agent, "libc.fprintf(s, b'%d', 123)\nlibc.fwrite(data, 1, len(data), s)\nlibc.fflush(s)\n"
                       "libc.ftell(s), libc.ferror(s)", data=data) == (3 + len(data), 0)
        assert at_once(agent, "room = ctypes.create_string_buffer(200000)\nlibc.rewind(s)\n"
                       "libc.fread(room, 1, 200000, s)\nroom.raw") == (b"123" + data)[:200000]
    assert agent.do("libc.fread(room, 1, 200000, s), libc.feof(s), libc.fclose(s)") == (len(data) + 3 - 200000, 1, 0)
    assert_everywhere(dirs, "f", b"123" + data)


@pytest.mark.parametrize("call", [
    "os.write(os.open(path, os.O_WRONLY | os.O_SYNC), big)", "os.write(os.open(path, os.O_WRONLY | os.O_DSYNC), big)",
    "os.pwritev(fd, [b'x'], 0, os.RWF_DSYNC)"])
def test_synchronous_writes_use_the_mount(dirs, preloaded, scratch, call):
    (dirs[0] / "f").write_bytes(b"x")
    code = f"import os\npath, big = 'f', bytes(100000)\nfd = os.open(path, os.O_RDWR)\nos.pwrite(fd, big, 0)\n{call}"
    run("strace", "-y", "-o", scratch / "trace", "-e", "trace=write,pwrite64,pwritev,pwritev2",
        HERE.programs["stagectl"], "exec", "/usr/bin/python3", "-IS", "-c", code, cwd=dirs[0],
        env={"LSAN_OPTIONS": "detect_leaks=0"})
    assert ["/stagefs-" in line for line in (scratch / "trace").read_text().splitlines()[:-1]] == [True, False]


@pytest.mark.parametrize("layout", ["auto", "stripe"])
def test_random_calls_beside_a_process_without_the_library(job, dirs, preloaded, layout):
    """Calls span local chunks, remote ones, holes and the end, while the other node writes and truncates."""
    stagectl("layout", dirs[0], layout)
    agent, model, chance = preloaded(dirs[0] / "f"), bytearray(b"w"), random.Random(5)

    def put(at, data):
        model.extend(bytes(max(at - len(model), 0)))
        model[at:at + len(data)] = data

    with opened(dirs[1] / "f") as remote, opened(dirs[0] / "f") as local:
        for step in range(250):
            at = max(chance.randrange(6) * CHUNK + chance.randint(-5000, 5000), 0)
            sizes = [chance.choice([0, 1, 3000, 7001, 7001, CHUNK + 9]) for _ in range(chance.randint(1, 3))]
            parts, what = [bytes([step + n & 255]) * size for n, size in enumerate(sizes)], chance.randrange(10)
            data = b"".join(parts)
            if what < 3 and data:
                assert agent.do("os.lseek(fd, at, 0)\nos.writev(fd, parts), os.lseek(fd, 0, 1)", at=at,
                                parts=parts) == (len(data), at + len(data))
                put(at, data)
            elif what == 3 and data:
                os.pwrite(chance.choice([local, remote]), data, at)
                put(at, data)
            elif what == 4:
                os.ftruncate(remote, at)
                put(at, b"")
                del model[at:]
            elif what == 5:
                assert_same(os.pread(chance.choice([local, remote]), len(data), at), model[at:at + len(data)])
            else:
                got, offset = agent.do("parts = list(map(bytearray, sizes))\nos.lseek(fd, at, 0)\n"
                                       "n = os.readv(fd, parts)\nb''.join(parts)[:n], os.lseek(fd, 0, 1)",
                                       at=at, sizes=sizes)
                assert_same(got, model[at:at + len(data)], f"step {step}")
                assert offset == at + len(got)
            assert [os.fstat(remote).st_size, agent.do("os.lseek(fd, 0, 2)")] == [len(model)] * 2, f"step {step}"
    assert own_descriptors(agent.process.pid)
    agent.kill()
    assert_everywhere(dirs, "f", bytes(model))


def test_a_removed_file_lives_until_it_is_closed(job, dirs, preloaded):
    agent, data = preloaded(dirs[0] / "f"), noise(3 * MIB)
    (dirs[1] / "f").unlink()
    (dirs[1] / "f").write_bytes(b"another")
    assert_same(agent.do("os.write(fd, data)\nos.pread(fd, 2 * len(data), 0)", data=data), data)
    used = job.used_bytes()[0]
    agent.do("os.close(fd)")
    assert not own_descriptors(agent.process.pid)
    wait_until(lambda: job.used_bytes()[0] < used - 2 * MIB, "the space is free")
    assert_everywhere(dirs, "f", b"another")


def test_a_stopped_process_holds_up_no_truncation(dirs, preloaded):
    agent = preloaded(dirs[0] / "f")
    agent.do("os.write(fd, b'x' * 100000)")
    with stopped(agent.process.pid):
        os.truncate(dirs[1] / "f", 2)
    assert agent.do("os.pread(fd, 10, 0), os.write(fd, b'y')") == (b"xx", 1)
    assert_everywhere(dirs, "f", b"xx" + bytes(99998) + b"y")


@pytest.mark.parametrize("cached_first", [False, True])
def test_a_granted_read_sees_a_mapping_of_its_node(dirs, preloaded, cached_first):
    (dirs[0] / "f").write_bytes(bytes(8 * MIB))  # a small one would be left to the kernel's cache
    agent = preloaded()
    agent.do("(fd := os.open(path, os.O_RDONLY))", path=str(dirs[0] / "f"))
    if cached_first:
        agent.do("view = mmap.mmap(fd, 0, prot=mmap.PROT_READ)\nview[0]")
    agent.do("[os.pread(fd, 1, 0) for _ in range(5)]")
    assert own_descriptors(agent.process.pid)
    assert agent.do("pages = mmap.mmap(os.open(path, os.O_RDWR), 0)\npages[:2] = b'ab'\nos.pread(fd, 2, 0)") == b"ab"


def test_grants_end_with_their_daemon(start_job, preloaded):
    job = start_job(1, "--no-passthrough")
    agent = preloaded(job.mounts[0] / "f")
    os.kill(job.pids[0], signal.SIGKILL)
    wait_until(lambda: not job.running(), "the daemon has ended")
    assert agent.do("libc.write(fd, b'x', 1), libc.fsync(fd), libc.close(fd)") == (-1, -1, -1)


@pytest.mark.medium
def test_grants_end_with_the_locks_of_a_stopped_daemon(start_job, preloaded):
    job = start_job(2, "--no-passthrough", "--timeout", "2s")
    with opened(job.mounts[0] / "f") as fd:
        agent = preloaded(job.mounts[1] / "f")
        agent.do("flock(fd, LOCK_EX), warm(fd)")
        assert own_descriptors(agent.process.pid)
        with stopped(job.pids[1]):
            fcntl.flock(fd, fcntl.LOCK_EX)
            agent.begin("libc.pwrite(fd, b'x', 1, long(0)), ctypes.get_errno()")
            assert agent.is_waiting()
        assert agent.finish() == (-1, errno.EIO)


def test_appends_land_at_the_end(dirs, preloaded):
    agent = preloaded(dirs[0] / "f")
    agent.do("log, twin = os.open(path, os.O_WRONLY | os.O_APPEND), os.dup(fd)\nwarm(twin)")
    for _ in range(6):
        agent.do("os.write(log, b'a')")
        with open(dirs[1] / "f", "ab") as other:
            other.write(b"b")
    agent.do("fcntl(fd, F_SETFL, os.O_APPEND)\nos.write(twin, b'c')")
    agent.do("fcntl(fd, F_SETFL, 0)\nwarm(twin)\nlibc.fdopen(fd, b'a')\nos.lseek(fd, 0, 0)\nos.write(twin, b'd')")
    assert_everywhere(dirs, "f", b"w" + b"ab" * 6 + b"cd")


@pytest.mark.parametrize("call, error", [
    ("libc.write(reader, big, len(big))", errno.EBADF), ("libc.read(writer, room, len(room))", errno.EBADF),
    ("libc.write(fd, pointer(8), 5)", errno.EFAULT), ("libc.read(fd, pointer(8), 1)", errno.EFAULT),
    ("libc.pwrite(fd, big, 1, long(-1))", errno.EINVAL), ("libc.writev(fd, room, -1)", errno.EINVAL),
    ("libc.pwrite(fd, big, 9, long(2 ** 63 - 2))", errno.EINVAL)])
def test_bad_calls_fail_as_ever_and_change_nothing(dirs, preloaded, call, error):
    agent = preloaded(dirs[0] / "f")
    agent.do("reader, writer = os.open(path, os.O_RDONLY), os.open(path, os.O_WRONLY)\nwarm(writer)\n"
             "big, room = bytes(100000), ctypes.create_string_buffer(100000)\n"
             "[os.pread(reader, 1, 0) for _ in big[:5]]")
    assert agent.do(f"{call}, ctypes.get_errno(), [os.lseek(n, 0, 1) for n in (fd, reader, writer)]") == (
        -1, error, [0, 0, 0])
    assert_everywhere(dirs, "f", b"w")


@pytest.mark.parametrize("write", ["libc.write(fd, data, len(data))", "libc.fwrite(data, 1, len(data), s)"])
def test_capacity_holds(start_job, preloaded, write):
    job = start_job(2, "--no-passthrough", "--capacity", "12M")
    agent, data = preloaded(job.mounts[0] / "f"), noise(128 * KIB)
    assert own_descriptors(agent.process.pid)
    # A short write() tells its cause at the next call. fwrite() has made that call, and another would skip data.
    again = "pass" if "fwrite" in write else write
    total, error, offset = agent.do(f"s = pointer(libc.fdopen(fd, b'w'))\nfor total in range(400):\n"
                                    f"    if {write} != len(data):\n        {again}\n        break\n"
                                    "total * len(data), ctypes.get_errno(), os.lseek(fd, 0, 1)", data=data)
    assert error == errno.ENOSPC and 16 * MIB < total <= offset <= 24 * MIB
    assert agent.do("libc.ferror(s)") == ("fwrite" in write)
    for store in job.stores:
        assert sum(path.stat().st_blocks for path in store.rglob("*") if path.is_file()
                   and path.parent.parent != store) * 512 in range(8 * MIB, 12 * MIB + 64 * KIB)
    assert_same((job.mounts[1] / "f").read_bytes(), (data * 400)[:offset])


def test_small_files_and_other_files_are_left_alone(dirs, scratch):
    code = """if True:
        import os, sys
        for path, calls in ("small", 3), (sys.argv[1], 200):
            fd = os.open(path, os.O_WRONLY | os.O_CREAT)
            for _ in range(calls):
                os.write(fd, b"x")
        os.read(os.open("small", os.O_RDONLY), 1 << 20)"""
    run("strace", "-y", "-o", scratch / "trace", HERE.programs["stagectl"], "exec", "/usr/bin/python3", "-IS", "-c",
        code, scratch / "other", cwd=dirs[0], env={"LSAN_OPTIONS": "detect_leaks=0"})
    lines = (scratch / "trace").read_text().splitlines()
    for path, wanted in [(scratch / "other", ["openat"] + ["write"] * 3 + ["statx"] + ["write"] * 197),
                         (dirs[0] / "small", ["openat"] + ["write"] * 3 + ["openat", "statx", "read"])]:
        assert [line.partition("(")[0] for line in lines if f"<{path}>" in line] == wanted


@pytest.mark.medium
def test_fortran(dirs, scratch):
    run("gfortran", "-o", scratch / "records", SOURCE / "tests/fs/posix/programs/records.f90")
    (disk := scratch / "disk").mkdir()
    for step, node in (1, 0), (2, 1), (3, 0):
        run(scratch / "records", step, cwd=disk)
        run("strace", "-y", "-o", scratch / f"trace{step}", "-e", "trace=pread64,pwrite64", HERE.programs["stagectl"],
            "exec", scratch / "records", step, cwd=dirs[node], env={"LSAN_OPTIONS": "detect_leaks=0"})
    for path in disk.iterdir():
        assert_everywhere(dirs, path.name, path.read_bytes())
    assert all("/stagefs-" in (scratch / f"trace{step}").read_text() for step in (1, 3))


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    program = tmp_path_factory.mktemp("preload") / "sharing"
    run("cc", "-D_GNU_SOURCE", "-O1", "-Wall", "-pthread", "-o", program, PROGRAMS / "sharing.c")
    return program


@pytest.mark.parametrize("case", ["threads", "processes", "signals", "readers", "followers", "vfork", "swaps",
                                  "cancel", "exit", "received", "clone", "execl", "failures"])
def test_sharing(dirs, sharing, case):
    """The program checks itself, and that the library is at work."""
    stagectl("exec", sharing, case, cwd=dirs[0])
    if case == "exit":
        assert_everywhere(dirs, "f", b"".join(b"%d\n" % n for n in range(100000)))


@pytest.mark.parametrize("start", ["os.fork() or (work(), os._exit(0))", "subprocess.Popen(python, pass_fds=[fd])",
                                   "os.posix_spawn(python[0], python, os.environ)"])
def test_a_writer_that_dies_in_a_call_leaves_no_gap_at_a_shared_offset(dirs, preloaded, start):
    """The kernel ends it at the size limit: as late as a kill could come, and before any byte is written."""
    work = ("import os, resource, signal\nos.write(FD, bytes(65536))\nsignal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
            "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nresource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))\n"
            "os.write(FD, bytes(65536))")
    agent = preloaded(dirs[0] / "f")
    assert agent.do("text = text.replace('FD', str(fd))\n"
                    "work, python = lambda: exec(text), [sys.executable, '-ISc', text]\n"
                    f"os.set_inheritable(fd, True)\nchild = {start}\nos.wait()[1] & 127, os.write(fd, b'end')",
                    text=work) == (signal.SIGXFSZ, 3)
    assert_everywhere(dirs, "f", bytes(65536) + b"end")


def test_append_mode_that_another_process_sets_holds_at_once(dirs, preloaded):
    agent = preloaded(dirs[0] / "f")
    agent.do("up, end = socket.socketpair()\nif not os.fork():\n    end.recv(1)\n    fcntl(fd, F_SETFL, os.O_APPEND)\n"
             "    end.send(b'.')\n    end.recv(1)\n    os._exit(0)\nwarm(fd)\nup.send(b'.'), up.recv(1)")
    agent.do("os.write(fd, b'a'), os.pwrite(fd, b'b', 0), up.send(b'.'), os.wait()")
    assert_everywhere(dirs, "f", b"wab")


def test_a_shell_s_children_share_its_redirection(dirs):
    stagectl("exec", "bash", "-c", "exec 3>f; for n in 1 2 3; do seq 50000; echo a; echo b; echo c; done >&3; "
             "exec >&3; for n in {1..9}; do echo $n; done", cwd=dirs[0])
    numbers = [b"%d\n" % n for n in range(1, 50001)]
    assert_everywhere(dirs, "f", (b"".join(numbers) + b"a\nb\nc\n") * 3 + b"".join(numbers[:9]))
