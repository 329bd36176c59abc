"""fcntl, OFD and flock locks hold across nodes."""

import fcntl
import os
import signal
import struct
import threading
from contextlib import ExitStack
from fcntl import F_GETLK, F_OFD_GETLK, F_RDLCK, F_UNLCK, F_WRLCK

import pytest

from harness.files import error_of, opened, together
from harness.host import wait_until

FLOCK_STRUCT = "hhqqi4x"


def lock_call(kind, mode, start=0, length=0, wait=False):
    """The Python that takes or drops a lock on `fd`, for an agent."""
    if kind == "flock":
        operation = {F_RDLCK: fcntl.LOCK_SH, F_WRLCK: fcntl.LOCK_EX, F_UNLCK: fcntl.LOCK_UN}[mode]
        return f"flock(fd, {operation | (0 if wait else fcntl.LOCK_NB)})"
    command = ("F_SETLK" if kind == "posix" else "F_OFD_SETLK") + ("W" if wait else "")
    return f"fcntl(fd, {command}, {struct.pack(FLOCK_STRUCT, mode, os.SEEK_SET, start, length, 0)!r})"


def gets(agent, *lock, **options):
    error = error_of(agent.do, lock_call(*lock, **options))
    assert error in (None, "EAGAIN", "EACCES")
    return error is None


def conflict(agent, mode, start, length, command=F_GETLK):
    """(mode, start, length) of a lock that is in the way, or None."""
    asked = struct.pack(FLOCK_STRUCT, mode, os.SEEK_SET, start, length, 0)
    mode, _, start, length, _ = struct.unpack(FLOCK_STRUCT, agent.do(f"fcntl(fd, {command}, {asked!r})"))
    return None if mode == F_UNLCK else (mode, start, length)


@pytest.fixture
def agents(dirs, start_agent):
    """One process on each node, with the same file open. Node 0 is its home."""
    return [start_agent(directory / "f") for directory in dirs]


KINDS = pytest.mark.parametrize("kind", ["posix", "ofd", "flock"])
RANGE_KINDS = pytest.mark.parametrize("kind", ["posix", "ofd"])


@KINDS
def test_readers_share_and_a_writer_excludes(agents, kind):
    for holder in agents:
        others = [agent for agent in agents if agent is not holder]
        assert gets(holder, kind, F_WRLCK)
        assert not any(gets(other, kind, mode) for other in others for mode in (F_RDLCK, F_WRLCK))
        assert gets(holder, kind, F_RDLCK)
        assert not gets(others[0], kind, F_WRLCK)
        assert all(gets(other, kind, F_RDLCK) for other in others)
        assert not gets(holder, kind, F_WRLCK)
        assert all(gets(agent, kind, F_UNLCK) for agent in agents)


@KINDS
def test_two_processes_on_one_node_exclude_each_other(dirs, start_agent, kind):
    (dirs[0] / "f").touch()
    first, second = start_agent(dirs[1] / "f"), start_agent(dirs[1] / "f")
    assert gets(first, kind, F_WRLCK) and not gets(second, kind, F_RDLCK)
    assert gets(second, kind, F_UNLCK) and not gets(second, kind, F_RDLCK)


@RANGE_KINDS
def test_ranges_split_merge_and_are_reported(agents, kind):
    _, holder, other = agents
    ask = F_GETLK if kind == "posix" else F_OFD_GETLK
    assert gets(holder, kind, F_WRLCK, 100, 100)
    assert conflict(other, F_RDLCK, 0, 0, ask) == (F_WRLCK, 100, 100)
    assert conflict(holder, F_WRLCK, 0, 0, ask) is None
    assert conflict(other, F_WRLCK, 0, 100, ask) is conflict(other, F_WRLCK, 200, 0, ask) is None
    assert not gets(other, kind, F_RDLCK, 199, 5) and not gets(other, kind, F_RDLCK, 0, 101)

    assert gets(holder, kind, F_UNLCK, 140, 20) and gets(holder, kind, F_RDLCK, 180, 10)
    found = [conflict(other, F_WRLCK, at, 1, ask) for at in (139, 140, 160, 185, 199)]
    assert found == [(F_WRLCK, 100, 40), None, (F_WRLCK, 160, 20), (F_RDLCK, 180, 10), (F_WRLCK, 190, 10)]

    assert gets(holder, kind, F_WRLCK, 130, 65)
    assert conflict(other, F_RDLCK, 150, 1, ask) == (F_WRLCK, 100, 100)
    assert gets(holder, kind, F_WRLCK, 2**40, 0)
    assert conflict(other, F_RDLCK, 2**62, 1, ask) == (F_WRLCK, 2**40, 0)


def test_ofd_locks_meet_posix_locks_and_flock_meets_neither(agents):
    assert gets(agents[0], "posix", F_WRLCK, 0, 10) and gets(agents[1], "ofd", F_WRLCK, 10, 10)
    assert not gets(agents[2], "ofd", F_WRLCK, 0, 10) and not gets(agents[2], "posix", F_WRLCK, 10, 10)
    assert gets(agents[2], "flock", F_WRLCK)


def test_getlk_names_a_holder_on_the_same_node(dirs, start_agent):
    (dirs[0] / "f").touch()
    holder, other = start_agent(dirs[1] / "f"), start_agent(dirs[1] / "f")
    assert gets(holder, "posix", F_WRLCK)
    answer = other.do("fcntl(fd, F_GETLK, asked)", asked=struct.pack(FLOCK_STRUCT, F_WRLCK, 0, 0, 0, 0))
    assert struct.unpack(FLOCK_STRUCT, answer)[4] == holder.process.pid


def end_lock(holder, kind, how):
    if how == "death":
        holder.kill()
    else:
        holder.do(lock_call(kind, F_UNLCK) if how == "unlock" else "os.close(fd)")


@KINDS
@pytest.mark.parametrize("how", ["unlock", "close", "death"])
def test_a_waiter_gets_the_lock_when_it_ends_and_so_does_the_very_next_try(agents, kind, how):
    last, holder, waiter = agents
    assert gets(holder, kind, F_WRLCK)
    waiter.begin(lock_call(kind, F_WRLCK, wait=True))
    assert waiter.is_waiting()
    end_lock(holder, kind, how)
    waiter.finish()
    assert not gets(last, kind, F_RDLCK)
    end_lock(waiter, kind, how)
    assert gets(last, kind, F_WRLCK)


@KINDS
def test_closing_another_descriptor_ends_only_posix_locks(agents, kind):
    _, holder, other = agents
    assert gets(holder, kind, F_WRLCK)
    holder.do("os.close(os.open(path, os.O_RDONLY))\nos.close(os.dup(fd))")
    assert gets(other, kind, F_WRLCK) == (kind == "posix")


@KINDS
def test_a_child_that_ends_leaves_its_parents_lock(agents, kind):
    _, holder, other = agents
    assert gets(holder, kind, F_WRLCK)
    holder.do("os.waitpid(os.fork() or os._exit(0), 0)")
    assert not gets(other, kind, F_RDLCK)


@KINDS
@pytest.mark.parametrize("signal_number", [signal.SIGUSR1, signal.SIGKILL], ids=["caught", "fatal"])
def test_a_signal_ends_the_wait_and_leaves_no_lock(agents, kind, signal_number):
    last, holder, waiter = agents
    assert gets(holder, kind, F_WRLCK)
    waiter.do("def interrupt(*_): raise OSError(4, 'interrupted')\nbool(signal.signal(signal.SIGUSR1, interrupt))")
    waiter.begin(lock_call(kind, F_WRLCK, wait=True))
    assert waiter.is_waiting()
    wait_until(lambda: open(f"/proc/{waiter.process.pid}/wchan").read() not in ("0", "pipe_read", "anon_pipe_read"),
               "the waiter is in its call")
    waiter.process.send_signal(signal_number)
    if signal_number == signal.SIGKILL:
        waiter.process.wait()
    else:
        assert error_of(waiter.finish) == "EINTR"
    assert not gets(last, kind, F_RDLCK)
    assert gets(holder, kind, F_UNLCK) and gets(last, kind, F_WRLCK)


def test_a_lock_follows_its_file_through_links_and_unlink(dirs, agents, start_agent):
    assert gets(agents[1], "posix", F_WRLCK)
    os.link(dirs[0] / "f", dirs[0] / "g")
    assert not gets(start_agent(dirs[2] / "g"), "posix", F_WRLCK)
    for name in "fg":
        os.unlink(dirs[0] / name)
    assert not gets(agents[2], "posix", F_WRLCK)
    assert gets(start_agent(dirs[2] / "f"), "posix", F_WRLCK)


@pytest.mark.concurrent
def test_close_then_reopen_on_another_node_never_meets_the_old_flock(dirs):
    for turn in range(150):
        with opened(dirs[turn % 3] / "f.h5") as fd:
            assert error_of(fcntl.flock, fd, fcntl.LOCK_EX | fcntl.LOCK_NB) is None, f"turn {turn}"


@KINDS
@pytest.mark.concurrent
def test_a_counter_under_a_lock_loses_no_step(dirs, agents, kind):
    for agent in agents:
        agent.begin(f"""for _ in range(60):
    {lock_call(kind, F_WRLCK, 0, 8, wait=True)}
    os.pwrite(fd, b"%08d" % (int(os.pread(fd, 8, 0) or 0) + 1), 0)
    {lock_call(kind, F_UNLCK, 0, 8)}
None""")
    for agent in agents:
        agent.finish()
    assert (dirs[1] / "f").read_bytes() == b"00000180"


@pytest.mark.concurrent
def test_hundreds_of_waiters_leave_the_daemons_free_and_each_get_a_turn(job, dirs):
    waiters = 300
    asking = threading.Semaphore(0)

    def wait_for_turn(fd):
        asking.release()
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, b"(")
        os.write(fd, b")")
        fcntl.flock(fd, fcntl.LOCK_UN)

    def hold(fd):
        try:
            for _ in range(waiters):
                asking.acquire()
            for node, directory in enumerate(dirs * 3):
                (directory / "other").write_text(str(node))
                assert (dirs[0] / "other").read_text() == str(node)
            assert all(len(os.listdir(f"/proc/{pid}/task")) < 64 for pid in job.pids)
            assert os.fstat(fd).st_size == 0
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)

    with ExitStack() as stack:
        fds = [stack.enter_context(opened(dirs[number % 3] / "f", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
               for number in range(waiters + 1)]
        fcntl.flock(fds[0], fcntl.LOCK_EX)
        together(lambda number, fd: wait_for_turn(fd) if number else hold(fd), fds)
    assert (dirs[2] / "f").read_bytes() == b"()" * waiters


@pytest.mark.parametrize("nodes", [(1, 1), (0, 1), (0, 1, 2)])
def test_the_wait_that_closes_a_cycle_fails(dirs, start_agent, nodes):
    """Each process holds a file whose home is its own node, and waits for the next one's."""
    ring = [start_agent(dirs[node] / str(at)) for at, node in enumerate(nodes)]
    for at, agent in enumerate(ring):
        agent.do("lockf(fd, LOCK_EX)\n(next := os.open(other, os.O_RDWR))",
                 other=str(dirs[nodes[at]] / str((at + 1) % len(ring))))
    for agent in ring[:-1]:
        agent.begin("lockf(next, LOCK_EX)")
        assert agent.is_waiting()
    assert error_of(ring[-1].do, "lockf(next, LOCK_EX)") == "EDEADLOCK"
    for agent, waiter in zip(ring[::-1], ring[-2::-1]):
        agent.kill()
        waiter.finish()


def test_of_two_readers_that_both_upgrade_one_fails(agents):
    for agent in agents:
        agent.do("lockf(fd, LOCK_SH)")
    agents[1].begin("lockf(fd, LOCK_EX)")
    assert agents[1].is_waiting()
    assert error_of(agents[2].do, "lockf(fd, LOCK_EX)") == "EDEADLOCK"
