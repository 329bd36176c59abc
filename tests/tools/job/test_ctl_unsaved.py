"""What counts as unsaved, which `down` does not remove unless it is told to."""

import os

import pytest

from harness.host import run, stagectl
from harness.signals import kill
from harness.staging import texts, write


def unsaved(job):
    """The names for which `down` keeps the stores. Resumes the job."""
    said = job.down(status=1).stderr
    assert "the stores are kept" in said
    job.up("--resume")
    prefix = f"stagectl:   {job.mounts[0]}/"
    return sorted(line.removeprefix(prefix) for line in said.splitlines() if line.startswith(prefix))


def sh(directory, script):
    run("sh", "-ec", script, cwd=directory)


def test_what_has_no_copy_is_named_until_it_has_one(start_job, scratch):
    job = start_job(2)
    bb = job.mounts[0]
    write(scratch / "in", {"input": "x", "edited": "x"})
    (scratch / "in/link").symlink_to("input")
    stagectl("in", scratch / "in", bb / "in")
    write(bb / "d", dict.fromkeys(["kept", "changed", "cut", "renamed", "there and back"], "data"))
    stagectl("out", bb / "d", scratch / "d")
    sh(job.mounts[1], """printf D | dd of=d/changed conv=notrunc status=none; truncate -s 1 d/cut; echo y >>in/edited
        mv d/renamed d/new; mv 'd/there and back' x; mv x 'd/there and back'
        touch empty; ln -s d/kept link; ln d/kept second; mkdir -p no/files; mkfifo fifo""")
    assert unsaved(job) == ["d/changed", "d/cut", "d/new", "d/there and back", "empty", "in/edited", "link"]
    stagectl("out", bb / "d", scratch / "d")
    stagectl("out", bb / "empty", bb / "in/edited", scratch / "d")
    assert unsaved(job) == ["link"]
    stagectl("out", bb, scratch / "all")
    assert job.down().stderr == "" and not os.listdir(job.stores[1])


def test_many_are_counted_and_a_few_are_named(start_job):
    job = start_job(2)
    for node, mount in enumerate(job.mounts):
        write(mount, {f"{node}/{number % 40}/{number}": "" for number in range(300)})
    said = job.down("--keep-unsaved", status=1).stderr
    assert "600 written files" in said and "and 590 more" in said and len(said.splitlines()) < 20


@pytest.mark.parametrize("ending", ["force", "kill"])
def test_a_file_that_is_rewritten_after_its_copy_and_never_closed(ending, start_job, scratch, start_agent, data_path):
    job = start_job(2, *data_path)
    (job.mounts[1] / "f").write_text("old")
    stagectl("out", job.mounts[0] / "f", scratch / "f")
    start_agent(job.mounts[1] / "f").do("os.pwrite(fd, b'new', 0)")
    if ending == "kill":
        kill(*job.pids)
        job.up("--resume")
    assert f"{job.mounts[0]}/f\n" in job.down("--force", status=1).stderr
    job.up("--resume")
    assert (job.mounts[0] / "f").read_text() == "new"


def test_what_up_excludes_is_scratch_in_a_resumed_job_too(start_job, scratch):
    job = start_job(2, "--exclude", "+ keep.tmp", "--exclude", "*.tmp", "--exclude", "/work/")
    write(job.mounts[1], dict.fromkeys(["a.tmp", "d/b.tmp", "d/keep.tmp", "work/x/y", "d/work/z", "e.tmp"], "x"))
    (job.mounts[0] / "e.tmp").rename(job.mounts[0] / "e")
    assert unsaved(job) == ["d/keep.tmp", "d/work/z", "e"]
    stagectl("out", job.mounts[0] / "d", job.mounts[0] / "e", scratch / "out")
    assert job.down().stderr == ""


def test_what_an_outs_patterns_left_out_counts_again_when_it_changes(start_job, scratch):
    job = start_job(2)
    bb = write(job.mounts[0], dict.fromkeys(["d/a", "d/a.tmp", "d/b.tmp", "d/c.tmp", "d/core/x", "d/sub/core/y",
                                             "e/a.tmp", "f/x.tmp", "g.tmp", "h"], "x"))
    stagectl("out", "--exclude", "*.tmp", "--exclude", "/core", bb / "d", scratch / "d")
    stagectl("out", "--exclude", "/f/*", "--exclude", "g.*", bb / "f", bb / "g.tmp", bb / "h", scratch / "more")
    stagectl("out", "--dry-run", "--exclude", "*.tmp", bb, scratch / "dry")
    sh(bb, "echo more >>d/b.tmp; mv d/c.tmp d/c; touch d/new.tmp")
    assert unsaved(job) == ["d/b.tmp", "d/c", "d/new.tmp", "e/a.tmp"]
    stagectl("out", "--exclude", "*.tmp", bb, scratch / "all")
    assert job.down().stderr == ""


@pytest.mark.parametrize("script, names", [("mv work run/step2", ["run/step2/deep/b.log"]),
                                           ("rm -r run; mv work run", ["run/deep/b.log"])])
def test_patterns_do_not_leave_out_what_a_directory_brings_later(start_job, scratch, script, names):
    job = start_job(2)
    bb = write(job.mounts[1], {"early/a.h5": "x", "early/a.log": "x", "work/deep/b.log": "x"})
    sh(bb, "mv early run")
    stagectl("out", "--exclude", "*.log", bb / "run", scratch / "run")
    sh(bb, script)
    assert unsaved(job) == names


def test_patterns_that_choose_nothing_fail_and_drop_nothing(start_job, scratch):
    job = start_job(1)
    bb = write(job.mounts[0], {"run/a.h5": "x", "run/a.log": "x"})
    for more in ([], [], ["--remove"], ["--remove"], ["--dry-run"]):
        said = stagectl("out", *more, "--include", "*.h5", "--exclude", "*", bb, scratch / "out", status=1).stderr
        assert "choose no file" in said
    assert unsaved(job) == ["run/a.h5", "run/a.log"]
    for _ in range(2):
        stagectl("out", "--include", "*/", "--include", "*.h5", "--exclude", "*", bb, scratch / "out")
    assert "choose no file" in stagectl("in", "--exclude", "*", scratch / "out", bb / "again").stderr
    assert job.down().stderr == "" and texts(scratch / "out") == {"run/a.h5": "x"}


def test_links_that_were_followed_count_as_saved(start_job, scratch):
    job = start_job(1)
    bb = write(job.mounts[0], {"step9/f": "x", "step8/f": "x", "d/f": "x"})
    sh(bb, "ln -s step9 latest; ln -s step8 step; ln -s f d/link; ln -s d forgotten")
    stagectl("out", bb / "latest", scratch / "latest")
    stagectl("out", bb / "step/f", scratch / "f")
    stagectl("out", "--dereference", bb / "d", scratch / "d")
    assert unsaved(job) == ["forgotten"]


def test_a_saved_link_into_the_mount_is_named(start_job, scratch):
    bb = write(start_job(1).mounts[0], {"f": "x"})
    sh(bb, f"ln -s {bb}/f absolute; ln -s f relative; ln -s {bb}x/f elsewhere")
    [line] = stagectl("out", bb, scratch / "out").stderr.splitlines()
    assert f"warning: {bb}/absolute is a link into the mount" in line


def test_no_copy_may_lie_where_down_would_remove_it(start_job, scratch):
    job = start_job(2)
    bb = write(job.mounts[0], {"d/f": "x"})
    [store] = job.stores[1].iterdir()
    (scratch / "link").symlink_to(job.mounts[1])
    for target in (scratch / "link/copy", store / "copy", store):
        for source in ("d", "d/f"):
            stagectl("out", "--remove", bb / source, target, status=1)
    assert unsaved(job) == ["d/f"]


def test_the_count_agrees_with_a_stage_out_that_failed(start_job, scratch):
    job = start_job(2)
    stagectl("in", write(scratch / "in", dict.fromkeys("abc", "x")), job.mounts[0])
    write(job.mounts[1], {"d": "x"})
    write(scratch / "out", {f"{name}/in the way": "" for name in "abcd"})
    assert "4 failed" in stagectl("out", job.mounts[0], scratch / "out", status=1).stdout
    said = job.down(status=1).stderr
    assert "and 3 more were not staged out" in said and "4 written files" in said


def test_files_on_a_lost_node_are_named_and_not_counted_as_saved(start_job):
    job = start_job(2)
    write(job.mounts[0], {"here": "x"})
    write(job.mounts[1], {"there": "x", "dir/f": "x"})
    kill(job.pids[1])
    assert unsaved(job) == ["dir", "here", "there"]


def test_with_backing_only_what_is_not_written_back_keeps_the_stores(start_job, home):
    job = start_job(2, "--backing", home, "--exclude", "*.tmp")
    write(job.mounts[1], {"d/a": "x", "b.tmp": "x"})
    (job.mounts[1] / "d").chmod(0o555)
    job.down("--keep-unsaved")
    assert texts(home) == {"d/a": "x"} and (home / "d").stat().st_mode & 0o777 == 0o555
    (home / "d").chmod(0o755)
