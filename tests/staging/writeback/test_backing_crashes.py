"""Write-back that is cut short at any step goes on, and leaves nothing behind."""

import errno

import pytest

from harness import signals
from harness.backing import assert_current, backing, flush, names, shell
from harness.files import MIB, noise
from harness.host import wait_until
from harness.staging import kill, temps, texts, worker_of, write

OLD = {"ckpt/a": "1", "ckpt/b": "1", "data": noise(2 * MIB), "x": "x", "y": "y", "gone/f": ""}
SCRIPT = """mkdir tmp; echo 2 > tmp/a; echo 2 > tmp/b; mv ckpt old; mv tmp ckpt; rm -r old gone
            mv data moved; ln moved twin; chmod 600 moved; mv x z; mv y x; mv z y; ln -s x link; echo done > DONE"""
POINTS = ["backing-temps-written:1", "backing-committed:1", "backing-before-ops:3",
          *(f"backing-after-ops:{number}" for number in range(1, 13))]


def assert_all_there(job, home):
    assert flush(job) == ""
    assert_current(job, home)
    assert names(home) == ["DONE", "ckpt", "ckpt/a", "ckpt/b", "link", "moved", "twin", "x", "y"]
    assert (home / "moved").read_bytes() == OLD["data"] and (home / "x").read_text() == "y"


@pytest.mark.parametrize("point", [
    point if point.endswith("after-ops:4") else pytest.param(point, marks=pytest.mark.slow) for point in POINTS])
def test_resume_goes_on_after_the_flusher_was_killed(start_job, home, monkeypatch, point):
    write(home, OLD)
    job = start_job(2, "--backing", home)
    job.down("--keep")
    monkeypatch.setenv("STAGEFS_TEST_CRASH", point)
    job.up("--resume")
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    shell(job, SCRIPT, 1)
    job.stagectl("flush", "--mount", job.mounts[0], status=1)
    kill(job, 0, 1)
    job.up("--resume")
    assert_all_there(job, home)


@pytest.mark.slow
@pytest.mark.parametrize("number", [2, 3, 5])
def test_write_back_outlives_workers_that_die(start_job, home, monkeypatch, number):
    write(home, OLD)
    monkeypatch.setenv("STAGEFS_TEST_CRASH", f"backing-op:{number}")
    job = start_job(2, "--backing", home)
    shell(job, SCRIPT, 1)
    assert "worker" in flush(job, status=1)
    wait_until(lambda: job.stagectl("flush", job.mounts[0], status=None).returncode == 0, "all is written", seconds=60)
    assert_all_there(job, home)


def test_a_lost_node_holds_up_removals_but_not_the_others_files(start_job, home):
    write(home, {"old": "old"})
    job = start_job(3, "--backing", home)
    kill(job, 2)
    shell(job, "echo new > new; rm old", 1)
    assert "node 2" in flush(job, status=1)
    assert texts(home) == {"new": "new\n", "old": "old"} and backing(job)["error_count"]
    kill(job, 0, 1)
    job.up("--resume")
    job.down()
    assert texts(home) == {"new": "new\n"}


@pytest.mark.medium
def test_a_name_in_a_lost_nodes_directory_gets_its_content_later(start_job, home):
    job = start_job(2, "--backing", home)
    shell(job, "mkdir d", 1)
    shell(job, "echo old > f; ln f d/twin")
    flush(job)
    kill(job, 1)
    shell(job, "echo new > f; mv f g")
    flush(job, status=1)
    job.up("--resume")
    job.down()
    assert texts(home) == {"g": "new\n", "d/twin": "new\n"}


def test_discarding_leaves_no_draft(start_job, home):
    job = start_job(1, "--backing", home)
    with open(job.mounts[0] / "open", "wb", buffering=0) as file:
        file.write(b"data")
        flush(job)
        assert temps(home)
        job.stagectl("down", job.mounts[0], "--force", "--discard", status=None)
        wait_until(lambda: not job.running(), "the daemon has ended")
        assert names(home) == []
        with pytest.raises(OSError):
            file.close()


@pytest.mark.medium
@pytest.mark.parametrize("mode", ["555", "100"])
def test_every_directory_has_its_mode_in_the_end_although_workers_die(start_job, plain_user, monkeypatch, mode):
    """Write-back opens up the old ones, and a plain user's keeps the new ones readable until the job ends."""
    home = plain_user.mkdir(plain_user.home / "home")
    plain_user.run("sh", "-ec", "for n in `seq 12`; do mkdir old$n; touch old$n/f; chmod 555 old$n; done", cwd=home)
    monkeypatch.setenv("STAGEFS_TEST_CRASH", "backing-op:7")
    job = start_job(1, "--backing", home, host=plain_user)
    shell(job, f"for n in `seq 12`; do echo new > old$n/f; mkdir -m {mode} new$n; done")
    job.down()
    found = {(path.name[:3], oct(path.stat().st_mode)[-3:]) for path in home.iterdir()}
    plain_user.run("chmod", "-R", "u+rwX", home)
    assert found == {("old", "555"), ("new", mode)} and list(texts(home).values()) == ["new\n"] * 12


def test_down_keeps_the_stores_until_the_last_step_has_succeeded(start_on_pfs, pfs):
    write(pfs.backing, {"f": "old"})
    job = start_on_pfs(1, "--exclude", "*.tmp")
    shell(job, "mv f f.tmp")
    flush(job)
    pfs.set(rename=errno.EIO)
    assert "f.tmp: Input/output error" in job.down(status=1).stderr
    pfs.clear()
    job.up("--resume")
    job.down()
    assert texts(pfs.backing) == {"f.tmp": "old"}


def test_a_worker_that_is_killed_at_rest_fails_no_read(start_job, home):
    write(home, {"first": "1", "second": "2"})
    job = start_job(1, "--backing", home)
    assert (job.mounts[0] / "first").read_text() == "1"
    signals.kill(*filter(None, [worker_of(job.pids[0])]))
    assert (job.mounts[0] / "second").read_text() == "2"
