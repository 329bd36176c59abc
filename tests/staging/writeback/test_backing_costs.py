"""What write-back costs grows no faster than what it is asked to do."""

import errno
import os
from pathlib import Path

import pytest

from harness.backing import flush, shell
from harness.host import HERE

pytestmark = pytest.mark.slow
LONG_WAY = "/".join(["long" * 60] * 15)


def cpu_seconds(pid):
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def rewrite_links(top, count):
    (top / "f").write_text("data")
    for number in range(count):
        os.link(top / "f", top / f"link{number}")
    HERE.stagectl("flush", top)
    (top / "f").write_text("more")


def make_chain(top, count):
    fd = os.open(top, os.O_RDONLY)
    for _ in range(count):
        os.mkdir("d", dir_fd=fd)
        above, fd = fd, os.open("d", os.O_RDONLY, dir_fd=fd)
        os.close(above)
    os.close(fd)


@pytest.mark.parametrize("make, count", [(rewrite_links, 150), (make_chain, 100)])
def test_eight_times_the_work_costs_node_0_about_eight_times_as_much(start_job, home, make, count):
    job = start_job(1, "--backing", home)
    costs = []
    for size in (count, 8 * count):
        before = cpu_seconds(job.pids[0])
        make(HERE.mkdir(job.mounts[0] / str(size)), size)
        flush(job)
        shell(job, f"rm -r {size}")
        flush(job)
        costs.append(cpu_seconds(job.pids[0]) - before)
        assert not os.listdir(home)
    assert costs[1] < 16 * costs[0]


def test_patterns_add_little_to_the_stage_out_of_a_deep_tree(start_job, home):
    costs = []
    for name, words in (("plain", []), ("patterns", ["--exclude", "*.tmp"])):
        job = start_job(1, "--backing", HERE.mkdir(home / name), *words)
        make_chain(job.mounts[0], 300)
        flush(job)
        before = cpu_seconds(job.pids[0])
        job.stagectl("out", job.mounts[0], home / name)
        costs.append(cpu_seconds(job.pids[0]) - before)
    assert costs[1] < 3 * costs[0]


def test_a_flush_does_not_compare_each_pending_path_with_each_that_it_names(start_on_pfs, pfs):
    job = start_on_pfs(1)
    pfs.set(create=errno.EIO)

    def cost(count):
        before = cpu_seconds(job.pids[0])
        job.stagectl("flush", *["x"] * count, cwd=job.mounts[0])
        return cpu_seconds(job.pids[0]) - before

    shell(job, "ls")
    of_names = cost(20000)
    shell(job, "seq 3000 | xargs touch")
    of_pending = cost(1)
    # Write-back's own retries of the pending files fall into some of the samples.
    assert min(cost(20000) for _ in range(3)) < 5 * (of_names + of_pending)


def test_another_node_passes_on_more_paths_than_a_message_holds(start_job, home):
    job = start_job(2, "--backing", home)
    shell(job, f"mkdir -p {LONG_WAY}; cd {LONG_WAY}; touch first last", 1)
    said = job.stagectl("flush", "first", *range(2500), "last", cwd=job.mounts[1] / LONG_WAY).stderr
    assert sorted(os.listdir(home / LONG_WAY)) == ["first", "last"] and "warning" in said
