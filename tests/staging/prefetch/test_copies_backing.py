"""Prefetching and replication in a job with a backing directory."""

import json

import pytest
from harness.files import KIB, MIB, assert_everywhere, assert_same, noise
from harness.host import HERE, run, wait_until
from harness.prefetch import bytes_read, everywhere, remote_reads
from harness.staging import big, stage, write

SAMPLE = 128 * KIB


def start_prefetch(cleanup, *words):
    prefetch = cleanup.enter_context(HERE.start(HERE.programs["stagectl"], "prefetch", *words))
    cleanup.callback(prefetch.kill)
    return prefetch


def test_nodes_that_prefetch_together_read_the_directory_once(start_job, pfs, cleanup):
    files = {"set/large": big(9 * MIB + 3),
             **{f"set/{number % 2}/{number}": noise(5000, number) for number in range(40)}}
    total = sum(map(len, files.values()))
    write(pfs.backing, {**files, "unasked": noise(MIB)})
    job = start_job(3, "--backing", pfs.path)
    pfs.set(log="", delay=2000)
    assert [each.wait() for each in [start_prefetch(cleanup, mount / "set") for mount in job.mounts]] == [0] * 3
    assert job.where(job.mounts[0] / "set") == everywhere(job, total)
    for name, content in files.items():
        assert_everywhere(job.mounts, name, content)
    assert (bytes_read(pfs), remote_reads(job)) == (total, 0)


@pytest.mark.medium
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_epoch_larger_than_the_store_is_read_once(start_job, pfs, scratch, cleanup, data_path, nodes):
    count = 150
    write(pfs.backing, {str(number): noise(SAMPLE, number) for number in range(count)})
    job = start_job(nodes, "--backing", pfs.path, "--capacity", "8M", *data_path)
    paths = [job.mounts[0] / str(number) for number in range(count)]
    (scratch / "list").write_text("".join(f"{path}\n" for path in paths))
    pfs.start_log()
    if nodes == 2:
        # These come as copies, and share the store with what is loaded.
        job.stagectl("prefetch", *(job.mounts[1] / str(number) for number in range(0, 90, 2)))
    prefetch = start_prefetch(cleanup, "--list", scratch / "list")
    for number, path in enumerate(paths):
        if number % 5 == 0:
            ahead = paths[min(number + 10, count - 1)]
            wait_until(lambda: job.where(ahead).get(0) == SAMPLE, "the window is ahead of the reader")
        assert_same(path.read_bytes(), noise(SAMPLE, number))
    assert (prefetch.wait(), bytes_read(pfs)) == (0, count * SAMPLE)


def test_a_tree_larger_than_the_store_does_not_evict_its_own_start(start_job, pfs):
    write(pfs.backing, {f"set/{number}": noise(MIB, number) for number in range(20)})
    job = start_job(1, "--backing", pfs.path, "--capacity", "8M")
    pfs.start_log()
    assert "did not fit" in job.stagectl("prefetch", job.mounts[0] / "set").stderr
    assert 5 * MIB <= bytes_read(pfs) == job.where(job.mounts[0] / "set")[0]


def test_a_file_that_cannot_be_read_is_named(start_job, pfs):
    write(pfs.backing, {"f": b"data"})
    job = start_job(1, "--backing", pfs.path)
    pfs.set(read=5)
    assert f"{job.mounts[0] / 'f'}: " in job.stagectl("prefetch", job.mounts[0] / "f", status=1).stderr
    pfs.clear()


def test_copies_take_the_place_of_clean_data_and_are_not_written_back(start_job, scratch):
    backing = write(scratch / "backing", {"old0": big(7 * MIB), "old1": big(7 * MIB, 1)})
    job = start_job(2, "--backing", backing, "--capacity", "8M")
    for node, mount in enumerate(job.mounts):
        (mount / f"old{node}").read_bytes()
    write(scratch, {"f": big(4 * MIB, 2)})
    assert not stage("in", "--replicate", scratch / "f", job.mounts[0] / "f")["warnings"]
    job.stagectl("flush", job.mounts[0])
    assert job.where(job.mounts[0] / "f") == everywhere(job, 4 * MIB)
    assert_everywhere([*job.mounts, backing], "f", big(4 * MIB, 2))
    assert sorted(path.name for path in backing.iterdir()) == ["f", "old0", "old1"]


@pytest.mark.slow
def test_stagebench_hands_its_order_to_prefetch(start_job, pfs, scratch, bench_mpi):
    dl = [HERE.programs["stagebench"], "dl", "--files", 30, "--sample-size", "8k", "--json", "--dir"]
    run(*dl, pfs.backing, "--write-only", "--keep")
    job = start_job(1, "--backing", pfs.path)
    pfs.start_log()
    done = run(*dl, job.mounts[0], "--read-only", "--prefetch", 'tee -a "$LIST" | "$STAGECTL" prefetch --list -',
               env={"LIST": scratch / "list", "STAGECTL": HERE.programs["stagectl"]})
    listed = (scratch / "list").read_text().splitlines()
    assert len(set(listed)) == 30 and sorted(listed[:30]) == sorted(listed[30:]) and listed[:30] != listed[30:]
    assert bytes_read(pfs) == 30 * 8 * KIB
    stalled = {name: value["median"] for name, value in json.loads(done.stdout)["metrics"].items()}
    assert stalled["epoch_1_stalled_seconds"] + stalled["epoch_2_stalled_seconds"] == pytest.approx(
        stalled["stalled_seconds"], rel=1e-3)
    assert "failed in epoch 1" in run(*dl, job.mounts[0], "--read-only", "--prefetch", "false", status=1).stderr
