"""The fabric transport, on libfabric's TCP provider. The file system's own tests run on it too: see tools/check."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from harness import leftovers
from harness.faults import once_back
from harness.files import KIB, MIB, assert_same, error_of, noise, opened, together
from harness.host import HERE, run, stagectl, wait_until
from harness.signals import stop

FABRIC = ("--transport", "fabric", "--no-passthrough")


def networks(job):
    return [node["network"] for node in job.status()["nodes"]]


def listeners(pid):
    """(address, port) of a daemon's listening sockets, in the order in which it opened them: libfabric's first."""
    rows = re.findall(rf"^\w+ +\w+ +\d+ +\d+ +(\S+):(\d+) .*pid={pid},fd=(\d+)", run("ss", "-Hlntup").stdout, re.M)
    return [(address, int(port)) for address, port, _ in sorted(rows, key=lambda row: int(row[2]))]


def traffic(job, which):
    """(bytes, segments) that the kernel has carried to and from each daemon's libfabric (0) or own (1) port."""
    ports = " or ".join(f"sport = :{listeners(pid)[which][1]}" for pid in job.pids)
    table = run("ss", "-Htni", f"( {ports} )").stdout
    return tuple(sum(map(int, re.findall(pattern, table)))
                 for pattern in (r"bytes_(?:sent|received):(\d+)", r"data_segs_(?:in|out):(\d+)"))


@pytest.mark.medium
def test_calls_and_data_travel_over_libfabric(start_job):
    job = start_job(2, *FABRIC)
    assert "Transport: fabric (libfabric's provider tcp" in job.stagectl("status", job.mounts[0]).stdout
    here, there = (mount / "f" for mount in job.mounts)
    first, second = noise(3 * MIB, 1), noise(2 * MIB, 2)
    here.write_bytes(first)
    with opened(there) as fd:
        os.pwrite(fd, first[:1], 0)  # opens the connection for bulk data
    before, own_before, fabric_before = networks(job), traffic(job, 1), traffic(job, 0)
    with opened(there) as fd:
        assert_same(os.pread(fd, len(first), 0), first)
        os.pwrite(fd, second, 0)
    for number in range(100):
        assert not (job.mounts[1] / f"absent{number}").exists()
    own, fabric, after = traffic(job, 1), traffic(job, 0), networks(job)
    assert_same(here.read_bytes(), second + first[len(second):])
    assert own == own_before
    assert fabric[0] - fabric_before[0] >= 5 * MIB and fabric[1] - fabric_before[1] >= 200
    # The kernel may split a few KiB off a call, and those travel in a message.
    assert after[0]["rma_bytes"] - before[0]["rma_bytes"] >= len(second) - 32 * KIB
    assert after[1]["rma_bytes"] - before[1]["rma_bytes"] >= len(first) - 32 * KIB
    assert after[0]["fabric_messages"] - before[0]["fabric_messages"] >= 100


def test_every_size_around_the_change_to_rma(start_job):
    job = start_job(2, *FABRIC)
    (job.mounts[0] / "f").write_bytes(bytes(MIB))
    with opened(job.mounts[0] / "f") as here, opened(job.mounts[1] / "f") as there:
        for size in [1, *range(12 * KIB - 136, 12 * KIB + 2), 64 * KIB, 64 * KIB + 1, MIB]:
            data = noise(size, size)
            os.pwrite(there, data, 0)
            assert_same(os.pread(here, size, 0), data)
            assert_same(os.pread(there, size, 0), data)


def test_one_host_listens_on_loopback_and_sleeps_when_idle(start_job):
    job = start_job(2, *FABRIC)
    for pid in job.pids:
        assert [address for address, _ in listeners(pid)] == ["127.0.0.1"] * 2

    def runs():
        return [path.read_text() for pid in job.pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]

    def slept():
        before = runs()
        time.sleep(0.3)
        return before and runs() == before

    wait_until(slept, "no thread of either daemon runs for 0.3 s")


@pytest.mark.medium
def test_a_message_without_the_token_is_dropped(start_job, scratch):
    flags = run("pkg-config", "--cflags", "--libs", "libfabric").stdout.split()
    run("cc", Path(__file__).with_name("stranger.c"), "-o", scratch / "stranger", *flags)
    job = start_job(2, *FABRIC)
    run(scratch / "stranger", listeners(job.pids[1])[0][1], 88, 0, 7, 1000, env={"IPATH_NO_BACKTRACE": 1})
    wait_until(lambda: networks(job)[1]["fabric_dropped"] == 4, "all four are dropped")
    (job.mounts[1] / "f").write_text("still here")
    assert (job.mounts[0] / "f").read_text() == "still here"


def test_tcp_neither_links_nor_loads_libfabric(start_job):
    assert "libfabric" not in run("ldd", HERE.programs["stagefsd"]).stdout
    job = start_job(2, "--transport", "tcp")
    assert "libfabric" not in Path(f"/proc/{job.pids[0]}/maps").read_text()
    assert "Transport: tcp\n" in job.stagectl("status", job.mounts[0]).stdout
    assert [(network["transport"], network["provider"]) for network in networks(job)] == [("tcp", None)] * 2


@pytest.mark.parametrize("missing", ["library", "provider"])
def test_up_says_what_is_missing(scratch, missing):
    for name in ("lib", "store"):
        (scratch / name).mkdir()
    (scratch / "lib/libfabric.so.1").touch()
    env, words = {"library": ({"LD_LIBRARY_PATH": scratch / "lib"}, "cannot load libfabric"),
                  "provider": ({"FI_PROVIDER": "absent"}, "FI_PROVIDER is absent")}[missing]
    done = stagectl("up", "--nodes", 2, "--mount", scratch / "m{node}", "--store", scratch / "store", *FABRIC,
                    env=env, status=1)
    assert words in done.stderr and "--transport tcp" in done.stderr
    assert sorted(path.name for path in scratch.rglob("*")) == ["lib", "libfabric.so.1", "store"]


def test_an_unknown_transport_is_refused(scratch):
    assert "give tcp or fabric" in stagectl("up", "--mount", scratch / "m", "--transport", "rdma", status=2).stderr


@pytest.mark.medium
def test_hosts_use_their_own_addresses(make_cluster, start_job):
    cluster = make_cluster(2)
    job = start_job(cluster, *FABRIC)
    data = noise(2 * MIB)
    cluster.nodes[0].path(job.mounts[0] / "f").write_bytes(data)
    assert_same(cluster.nodes[1].path(job.mounts[1] / "f").read_bytes(), data)
    assert networks(job)[1]["rma_bytes"] >= len(data)
    bound = re.findall(r" (\S+):\d+ ", cluster.nodes[1].run("ss", "-Hlnt").stdout)
    assert bound == [cluster.addresses["n2"]] * 2


@pytest.mark.medium
@pytest.mark.parametrize("name", ["efa", "psm3"])
def test_providers_that_must_be_polled_or_told_of_forks(scratch, plain_user, start_job, monkeypatch, name):
    """A plain user's daemon forks to mount."""
    run("cc", "-shared", "-fPIC", Path(__file__).with_name("odd_fabric.c"), "-o", scratch / "libfabric.so.1",
        *run("pkg-config", "--cflags", "libfabric").stdout.split())
    real = run("pkg-config", "--variable=libdir", "libfabric").stdout.strip()
    for variable, value in {"LD_LIBRARY_PATH": scratch, "REAL_LIBFABRIC": f"{real}/libfabric.so.1",
                            "ODD_PROVIDER": name, "FI_EFA_USE_HUGE_PAGE": 1}.items():
        monkeypatch.setenv(variable, str(value))
    job = start_job(2, *FABRIC, host=plain_user)
    (scratch / "data").write_bytes(noise(3 * MIB))
    plain_user.run("cp", scratch / "data", job.mounts[0] / "f")
    plain_user.run("cmp", scratch / "data", job.mounts[1] / "f")
    assert [network["provider"] for network in networks(job)] == [name] * 2
    assert networks(job)[1]["rma_bytes"] >= 2 * MIB


@pytest.mark.medium
@pytest.mark.parametrize("variable, value", [("SLINGSHOT_VNIS", "8,100"), ("FI_PROVIDER", "absent")])
def test_a_node_that_returns_outside_the_jobs_fabric_uses_tcp(start_job, monkeypatch, variable, value):
    monkeypatch.setenv("SLINGSHOT_VNIS", "7,100")
    job = start_job(3, *FABRIC)
    data = noise(3 * MIB)
    (job.mounts[1] / "f").write_bytes(data)
    os.kill(job.pids[1], signal.SIGKILL)
    wait_until(lambda: not leftovers.alive(job.pids[1]), "the daemon has died")
    monkeypatch.setenv(variable, value)
    job.up("--resume")
    (job.mounts[0] / "g").write_bytes(data)
    for node, name in (0, "f"), (1, "g"), (2, "g"):
        assert_same(once_back((job.mounts[node] / name).read_bytes), data)
    assert [network["rma_bytes"] > 0 for network in networks(job)] == [False, False, True]
    assert networks(job)[1]["fabric_messages"] == 0


def test_a_killed_peer_gives_eio(start_job):
    job = start_job(2, *FABRIC)
    (job.mounts[1] / "f").write_bytes(noise(MIB))
    with opened(job.mounts[0] / "f") as fd:
        assert len(os.pread(fd, MIB, 0)) == MIB
        os.kill(job.pids[1], signal.SIGKILL)
        assert error_of(os.pwrite, fd, bytes(MIB), 0) == "EIO"
    job.destroy()


@pytest.mark.slow
def test_a_write_that_timed_out_never_lands_with_other_bytes(start_job):
    """The stopped node finds the offer when it wakes, after its sender has given up and moved other data."""
    job = start_job(3, *FABRIC)
    # Small enough that the kernel never splits a call, of which a part might land.
    old, late, other = (noise(512 * KIB, seed) for seed in range(3))
    (job.mounts[1] / "f").write_bytes(old)
    (job.mounts[2] / "g").write_bytes(old)
    with opened(job.mounts[0] / "f") as f, opened(job.mounts[0] / "g") as g:
        os.pwrite(f, old, 0)
        stop(job.pids[1])
        try:
            assert error_of(os.pwrite, f, late, 0) == "EIO"
            os.pwrite(g, other, 0)
        finally:
            os.kill(job.pids[1], signal.SIGCONT)
        assert once_back(os.pread, f, MIB, 0) in (old, late)
        os.pwrite(f, late, 0)
    assert_same((job.mounts[1] / "f").read_bytes(), late)


@pytest.mark.medium
@pytest.mark.concurrent
@pytest.mark.parametrize("transport", ["tcp", "fabric"])
def test_a_stopped_reader_that_fills_a_server_only_delays_others(start_job, cleanup, transport):
    """Node 0 has more replies for node 1 than it has room for, so node 2's writes have to wait for room."""
    job = start_job(3, "--transport", transport, "--no-passthrough")
    piece, readers = 256 * KIB, 110
    old, new = noise(readers * piece, 1), noise(2 * MIB, 2)
    (job.mounts[0] / "read").write_bytes(old)
    (job.mounts[0] / "written").write_bytes(bytes(len(new)))
    source = cleanup.enter_context(opened(job.mounts[1] / "read"))
    target = cleanup.enter_context(opened(job.mounts[2] / "written"))
    # Afterwards neither node needs anything of node 0 but the data.
    for fd, content in (source, old), (target, new):
        for offset in range(0, len(content), MIB):
            os.pwrite(fd, os.pread(fd, 1, offset), offset)

    def act(number, is_reader):
        if is_reader:
            return os.pread(source, piece, number * piece)
        time.sleep(0.3)
        os.kill(job.pids[1], signal.SIGSTOP)
        try:
            os.kill(job.pids[0], signal.SIGCONT)
            time.sleep(0.2)
            assert os.pwrite(target, new, 0) == len(new)
        finally:
            os.kill(job.pids[1], signal.SIGCONT)
        return b""

    stop(job.pids[0])
    assert_same(b"".join(together(act, [True] * readers + [False])), old)
    assert_same((job.mounts[0] / "written").read_bytes(), new)
