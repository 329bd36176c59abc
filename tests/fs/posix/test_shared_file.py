"""One file that many nodes write: where its chunks go, and what it costs its home."""

import pytest

from harness.agent import Agent
from harness.files import CHUNK, KIB, MIB, assert_everywhere, noise, opened
from harness.preload import LIBRARY, own_descriptors

NODES = 4
IOR_HARD = 47_008


@pytest.fixture(params=["daemon", "preload"])
def ranks(request, start_job, monkeypatch, cleanup):
    """A job, and write(rank, [(offset, length), ...]). There are two ranks a node, and all have "f" open."""
    job = start_job(NODES)
    (job.mounts[1] / "f").touch()
    with monkeypatch.context() as patch:
        if request.param == "preload":
            patch.setenv("LD_PRELOAD", str(LIBRARY))
        agents = [Agent() for _ in range(2 * NODES)]
    for rank, agent in enumerate(agents):
        cleanup.callback(agent.kill)
        agent.do("(fd := os.open(path, os.O_RDWR))", path=str(job.mounts[rank // 2] / "f"))

    def write(rank, data, pieces):
        agents[rank].do("[os.pwrite(fd, piece, at) for at, piece in pieces]",
                        pieces=[(at, data[at:at + length]) for at, length in pieces])
        assert rank or bool(own_descriptors(agents[0].process.pid)) == (request.param == "preload")

    return job, write


def strided(rank, nr_ranks, record, length):
    return [(at, record) for at in range(rank * record, length, nr_ranks * record)]


@pytest.mark.parametrize("record, writers", [(IOR_HARD, range(8)), (64 * KIB, range(0, 8, 2))])
def test_interleaved_writes_spread_though_one_node_is_far_ahead(ranks, record, writers):
    job, write = ranks
    data = noise(24 * MIB)
    for place, rank in enumerate(writers):
        write(rank, data, strided(place, len(writers), record, len(data)))
    shares = job.where(job.mounts[0] / "f")
    assert len(shares) == NODES and max(shares.values()) <= 1.5 * len(data) / NODES, shares
    assert_everywhere(job.mounts[2:3], "f", data)


@pytest.mark.parametrize("layout", ["a part each", "a part for two", "whole chunks in turn"])
def test_large_parts_stay_with_their_writers(ranks, layout):
    """Each node in turn writes small arrays in a header as HDF5 does, and then its 4 MiB."""
    job, write = ranks
    header, part = CHUNK if layout == "whole chunks in turn" else 13_376, 4 * MIB
    data = bytearray(header) + noise(NODES * part)
    for node in range(NODES):
        rank, first = 2 * node, header + node * part
        write(rank, data, [(array * KIB + node * 260, 260) for array in range(8)])
        if layout == "a part each":
            write(rank, data, [(at, 32 * KIB) for at in range(first, first + part, 32 * KIB)])
        elif layout == "a part for two":
            for place in range(2):
                write(rank + place, data, [(first + at, size) for at, size in strided(place, 2, 32 * KIB, part)])
        else:
            write(rank, data, [(header + at, size) for at, size in strided(node, NODES, CHUNK, NODES * part)])
    shares = job.where(job.mounts[0] / "f")
    assert all(part - CHUNK <= shares[node] <= part + CHUNK + 8 * KIB for node in range(NODES)), shares
    assert_everywhere(job.mounts[3:], "f", data)


def test_a_file_that_one_node_writes_with_gaps_stays_there(start_job, start_agent):
    job = start_job(2)
    writer = start_agent(job.mounts[1] / "f")
    with opened(job.mounts[0] / "f", flags=0):
        writer.do("[os.pwrite(fd, b'x' * size, at) for at, size in pieces]", pieces=strided(0, 8, IOR_HARD, 16 * MIB))
    assert list(job.where(job.mounts[0] / "f")) == [1]
