"""`stagectl prefetch`, from other nodes."""

import os
import random
import signal
import subprocess
import sys

import pytest
from harness.files import KIB, MIB, assert_same, noise, opened
from harness.host import HERE, SOURCE, run, wait_until
from harness.prefetch import await_no_copies, copy_bytes, remote_reads
from harness.staging import big, write

SAMPLE = 64 * KIB


class Samples:
    """Files on node 0, which node 1 is to read."""

    def __init__(self, job, cleanup, count):
        self.job, self.cleanup = job, cleanup
        self.numbers = random.Random(5).sample(range(count), count)
        write(job.mounts[0] / "set", {str(number): noise(SAMPLE, number) for number in self.numbers})
        self.paths = [job.mounts[1] / f"set/{number}" for number in self.numbers]

    def follow(self, *options, listed=None):
        prefetch = HERE.start(HERE.programs["stagectl"], "prefetch", "--list", "-", *options, text=True,
                              stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        self.cleanup.enter_context(prefetch)
        self.cleanup.callback(prefetch.kill)
        if listed != []:
            prefetch.stdin.writelines(f"{path}\n" for path in listed or self.paths)
            prefetch.stdin.close()
        return prefetch

    def is_here(self, index):
        return self.job.where(self.paths[index]).get(1) == SAMPLE

    def await_here(self, index):
        wait_until(lambda: self.is_here(index), f"file {index} of the list is here")

    def read(self, *indices):
        for index in indices:
            assert_same(self.paths[index].read_bytes(), noise(SAMPLE, self.numbers[index]))


@pytest.fixture
def samples(start_job, cleanup):
    return Samples(start_job(2), cleanup, 100)


def test_files_and_trees_come_to_the_calling_node_alone(start_job):
    job = start_job(3)
    job.stagectl("layout", job.mounts[0], "stripe")
    files = {"one": big(9 * MIB + 1), "tree/a": b"a", "tree/b/c": noise(MIB + 1), "tree/empty": b"", "linked": b"xy",
             os.fsdecode(b"tree/\xff\n"): b"odd"}
    write(job.mounts[0], {**files, "unasked": noise(3 * MIB)})
    (job.mounts[0] / "link").symlink_to("tree/../linked")
    (job.mounts[0] / "tree/link").symlink_to("../unasked")
    done = job.stagectl("prefetch", "one", job.mounts[1] / "tree", "link", cwd=job.mounts[1])
    assert not done.stdout and not done.stderr
    for name, content in files.items():
        assert job.where(job.mounts[2] / name).get(1, 0) == len(content)
        assert_same((job.mounts[1] / name).read_bytes(), content)
    assert remote_reads(job) == 0
    assert copy_bytes(job)[0] == copy_bytes(job)[2] == 0 and job.where(job.mounts[1] / "unasked")[1] == MIB
    (job.mounts[2] / "one").write_bytes(b"new")
    assert (job.mounts[1] / "one").read_bytes() == b"new"
    run("rm", "-r", job.mounts[0] / "tree", job.mounts[0] / "linked")
    await_no_copies(job)


def test_what_is_missing_is_named_and_the_rest_comes(samples, scratch):
    top = samples.job.mounts[1]
    (top / "loop").symlink_to("loop")
    (top / "away").symlink_to(scratch)
    (top / "good").symlink_to(samples.paths[1])
    bad = [top / "nothing", top / "no/such", top / "loop", top / "away", scratch, samples.paths[2] / "below"]
    for words, lines in (([*bad, samples.paths[0]], ""), (["--list", "-"], "\n".join(map(str, [*bad, top / "good"])))):
        errors = samples.job.stagectl("prefetch", *words, input=lines, status=1).stderr
        assert len(errors.splitlines()) == len(bad) and all(f"{path}: " in errors for path in bad)
    assert samples.is_here(0) and samples.is_here(1)


def test_a_list_may_come_from_any_editor(samples, scratch):
    a, b, c = (os.path.relpath(path, samples.job.mounts[1]) for path in samples.paths[:3])
    (scratch / "list").write_bytes(f"\ufeff{a} \r\n\r\n  \n./set/../{b}\r{c}".encode())
    samples.job.stagectl("prefetch", "--list", scratch / "list", cwd=samples.job.mounts[1])
    assert copy_bytes(samples.job) == [0, 3 * SAMPLE]
    samples.job.stagectl("prefetch", "--list", "-")
    for content, words in (f"{a}\n".encode("utf-16"), "UTF-8"), (b"x" * 100_000, "limit"):
        (scratch / "list").write_bytes(content)
        assert words in samples.job.stagectl("prefetch", "--list", scratch / "list", status=1).stderr
    for unreadable in scratch, scratch / "none":
        assert "cannot read the list" in samples.job.stagectl("prefetch", "--list", unreadable, status=1).stderr


@pytest.mark.parametrize("words", ["", "a --list b", "a --window 1M", "--list a --window 0", "--list a --jobs 0",
                                   "--list a --patience soon", "--list a --list b"])
def test_wrong_words(words):
    assert "--help" in HERE.stagectl("prefetch", *words.split(), status=2).stderr


def test_what_cannot_come_is_a_warning(start_job):
    job = start_job(2, "--capacity", "8M")
    write(job.mounts[0], {"large": big(6 * MIB), "busy": b"1"})
    write(job.mounts[1], {"own": big(4 * MIB)})
    assert "did not fit" in job.stagectl("prefetch", job.mounts[1] / "large").stderr
    assert copy_bytes(job)[1] >= 3 * MIB and job.used_bytes()[1] <= 8 * MIB
    with opened(job.mounts[0] / "busy") as fd:
        os.write(fd, b"2")
        assert "being written" in job.stagectl("prefetch", job.mounts[1] / "busy").stderr


@pytest.mark.slow
def test_an_epoch_larger_than_the_room_streams_through(start_job, cleanup):
    job = start_job(2, "--capacity", "8M")
    write(job.mounts[1], {"ballast": big(6 * MIB)})
    samples = Samples(job, cleanup, 96)
    prefetch = samples.follow(listed=samples.paths * 2)
    for index in [*range(96)] * 2:
        # Each file has come well before its turn, and must still be here then.
        samples.await_here(min(index + 5, 95))
        samples.await_here(index)
        samples.read(index)
    assert (prefetch.wait(), prefetch.stderr.read(), remote_reads(job)) == (0, "", 0)


@pytest.mark.slow
def test_the_window_waits_for_a_reader_but_not_for_ever(samples):
    prefetch = samples.follow("--window", "640K", "--patience", "500ms")
    assert prefetch.wait() == 1 and "nothing on this node reads" in prefetch.stderr.read()
    assert 10 * SAMPLE <= copy_bytes(samples.job)[1] <= 11 * SAMPLE
    assert samples.follow().wait() == 0, "a list that fits needs no reader"
    assert copy_bytes(samples.job)[1] == 100 * SAMPLE


@pytest.mark.medium
def test_readers_that_glance_skip_and_overtake(samples):
    prefetch = samples.follow("--window", "640K")
    samples.await_here(9)
    samples.read(99, 3, 0, 8, 1)
    samples.await_here(18)
    assert not samples.is_here(25)
    wait_until(lambda: samples.read(60, 61, 62) or samples.is_here(70), "the window has moved on")
    assert not samples.is_here(40) and not samples.is_here(80)
    samples.read(*range(63, 99, 4))
    assert prefetch.wait() == 0


@pytest.mark.slow
def test_a_pipe_is_followed_as_it_is_written_and_a_kill_ends_it(samples):
    prefetch = samples.follow("--window", "640K", listed=[])
    for index in range(3):
        print(samples.paths[index], file=prefetch.stdin, flush=True)
        samples.await_here(index)
    prefetch.stdin.writelines(f"{path}\n" for path in samples.paths[3:])
    prefetch.stdin.close()
    samples.await_here(9)
    prefetch.send_signal(signal.SIGKILL)
    prefetch.wait()
    run("sleep", "1.2")
    samples.read(*range(10))
    assert not samples.is_here(14)


@pytest.mark.medium
@pytest.mark.parametrize("through", [[], ["exec"]], ids=["mount", "preload"])
def test_one_large_file_is_followed_within(start_job, cleanup, through):
    job = start_job(2)
    samples = Samples(job, cleanup, 0)
    write(job.mounts[0], {"shard": big(32 * MIB)})
    prefetch = samples.follow("--window", "6M", listed=[job.mounts[1] / "shard"])
    wait_until(lambda: copy_bytes(job)[1] >= 6 * MIB, "the window is full")
    # A look at the index at its end is not yet the reading.
    script = "import os, sys; f = os.open(sys.argv[1], 0); os.pread(f, 9, 31 << 20); os.close(f); " \
             "f = os.open(sys.argv[1], 0); [os.read(f, 1 << 20) for _ in range(12)]; sys.stdin.read()"
    with HERE.start(*(through and [HERE.programs["stagectl"], *through]), sys.executable, "-c", script,
                    job.mounts[1] / "shard", stdin=subprocess.PIPE):
        wait_until(lambda: copy_bytes(job)[1] >= 13 * MIB, "the window has moved")
        assert copy_bytes(job)[1] <= 20 * MIB
    assert prefetch.wait() == 0


@pytest.mark.slow
def test_one_file_larger_than_the_node_streams_through(start_job, cleanup):
    job = start_job(4, "--capacity", "12M", "--layout", "stripe")
    content = big(24 * MIB)
    write(job.mounts[0], {"shard": content})
    prefetch = Samples(job, cleanup, 0).follow(listed=[job.mounts[1] / "shard"])
    with opened(job.mounts[1] / "shard", os.O_RDONLY) as fd:
        for offset in range(0, 24 * MIB, MIB):
            run("sleep", "0.02")
            assert_same(os.pread(fd, MIB, offset), content[offset:offset + MIB])
        assert (prefetch.wait(), prefetch.stderr.read()) == (0, "")
        assert_same(os.pread(fd, 24 * MIB, 0), content)


def test_down_ends_it(samples):
    prefetch = samples.follow("--window", "640K")
    samples.await_here(9)
    samples.job.down("--discard")
    assert prefetch.wait() == 1


def test_the_example_of_a_data_loader(start_job, cleanup):
    job = start_job(2)
    Samples(job, cleanup, 40)
    done = run(sys.executable, SOURCE / "tools/examples/data_loader.py", job.mounts[1] / "set",
               env={"PATH": f"{HERE.programs['stagectl'].parent}:{os.environ['PATH']}"})
    assert done.stdout.splitlines() == [f"epoch {epoch}: 40 samples, {40 * SAMPLE} bytes" for epoch in range(3)]
    assert not done.stderr and copy_bytes(job)[1] > 0


@pytest.mark.slow
def test_the_example_that_runs_tasks_where_their_input_is(start_job, make_cluster):
    cluster = make_cluster(3)
    job = start_job(cluster)
    names = {job.mounts[0] / f"in put;{number}": cluster.names[number % 3] for number in range(5)}
    for path, host in names.items():
        cluster.hosts[host].run("tee", path, input="data")
    done = job.host.run(sys.executable, SOURCE / "tools/examples/run_near_data.py", "--launcher", cluster.launcher,
                        "--task", """sh -c 'echo "$0 on $(hostname)"'""", *names,
                        env={"PATH": f"{HERE.programs['stagectl'].parent}:{os.environ['PATH']}"})
    assert sorted(done.stdout.splitlines()) == [f"{path} on {host}" for path, host in names.items()]
