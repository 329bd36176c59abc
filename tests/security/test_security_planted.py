"""What another user has put in a directory like /tmp is never turned against a job."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.host import SOURCE, run, wait_until
from harness.security import STRANGER, public_directory, script, socket_name


@pytest.fixture
def tmp(scratch):
    return public_directory(scratch / "tmp")


@pytest.fixture
def precious(victim, scratch):
    """An empty directory of the victim's, at which the links aim."""
    return victim.mkdir(scratch / "precious")


def up(victim, cleanup, status=0, **places):
    cleanup.callback(victim.stagectl, "down", places["mount"], "--force", "--discard", status=None, cwd="/")
    return victim.stagectl("up", *(f"--{name}={path}" for name, path in places.items()), status=status, cwd="/")


@pytest.mark.parametrize("option", ["mount", "store", "log"])
def test_a_planted_place_is_refused(option, victim, stranger, tmp, precious, scratch, cleanup):
    own = victim.mkdir(scratch / "own")
    stranger.run("sh", "-ec", f"ln -s {precious} link; mkdir -m 777 open open/below; mkfifo -m 666 fifo", cwd=tmp)
    for name in ("link", "link/below", "open", "open/below", "fifo"):
        done = up(victim, cleanup, status=1, **{"mount": own / "m", "store": own, option: tmp / name})
        assert "another user" in done.stderr or (name == "fifo" and "not a directory" in done.stderr)
    assert not [*precious.iterdir(), *own.iterdir(), *(tmp / "open/below").iterdir()]


def test_own_links_and_a_colleagues_directory_for_our_group_are_used(plain_user, stranger, tmp, cleanup):
    project = tmp / "project"
    project.mkdir()
    os.chown(project, STRANGER, plain_user.gid)
    project.chmod(0o2775)
    plain_user.run("ln", "-s", plain_user.home, tmp / "link")
    up(plain_user, cleanup, mount=tmp / "link/m", store=project, log=project / "logs")
    assert socket_name(plain_user.home / "m", plain_user.holder.pid) and list((project / "logs").iterdir())


def test_a_planted_log_is_refused(victim, stranger, tmp, precious, scratch, cleanup):
    own = victim.mkdir(scratch / "own")
    up(victim, cleanup, mount=own / "m", store=own, log=tmp)
    victim.stagectl("down", own / "m", cwd="/")
    [log] = tmp.iterdir()
    for plant in (f"ln -s {precious}/file", "mkfifo -m 666", "install -m 666 /dev/null", "mkdir -m 777"):
        run("rm", "-r", log)
        stranger.run("sh", "-c", f"{plant} {log}")
        assert "cannot write the log" in up(victim, cleanup, status=1, mount=own / "m", store=own, log=tmp).stderr
        assert not list(precious.iterdir()) and not (log.is_file() and log.read_text())


def test_a_planted_store_is_neither_resumed_nor_removed(victim, stranger, tmp, scratch, cleanup):
    mount = victim.mkdir(scratch / "own") / "m"
    up(victim, cleanup, mount=mount, store=tmp)
    victim.stagectl("down", mount, "--keep", cwd="/")
    [kept] = tmp.iterdir()
    elsewhere = kept.rename(scratch / "elsewhere")
    shutil.copytree(elsewhere, kept)
    run("chown", "-R", STRANGER, kept)
    run("chmod", "-R", "a+rwX", kept)
    stranger.run("ln", "-s", elsewhere, f"{str(kept)[:-6]}linked")
    stranger.run("mkfifo", f"{str(kept)[:-6]}a-fifo")
    before = sorted([*tmp.rglob("*"), *elsewhere.rglob("*")])
    victim.stagectl("up", "--resume", "--mount", mount, "--store", tmp, status=1, cwd="/")
    up(victim, cleanup, mount=mount, store=tmp)
    victim.stagectl("down", mount, "--discard", cwd="/")
    assert sorted([*tmp.rglob("*"), *elsewhere.rglob("*")]) == before


def test_staging_follows_no_planted_link(victim, stranger, tmp, precious, start_job):
    job = start_job(1, host=victim)
    victim.run("sh", "-ec", f"echo mine > {precious}/f; mkdir d d/sub; echo new > d/f; echo new > d/sub/f; "
               "head -c 3M /dev/zero > large", cwd=job.mounts[0])
    stranger.run("ln", "-s", precious, tmp / "results")
    for words in (["out", job.mounts[0] / "d", tmp / "results"], ["in", tmp / "results", job.mounts[0] / "taken"]):
        assert "another user" in job.stagectl(*words, status=1, cwd="/").stderr

    # A slow copy shows its temporary name, which the next copy of that file has too.
    transfer = job.stagectl("out", "--async", "--bwlimit", "1K", job.mounts[0] / "large", tmp / "large", cwd="/")
    [temporary] = wait_until(lambda: list(tmp.glob(".stagefs-*")), "the copy has begun")
    job.stagectl("cancel", transfer.stdout.strip(), "--mount", job.mounts[0], cwd="/")
    for name in (temporary, tmp / "f"):
        stranger.run("ln", "-s", precious / "f", name)
    stranger.run("ln", "-s", precious, tmp / "sub")
    job.stagectl("out", job.mounts[0] / "large", tmp / "large", status=None, cwd="/")
    job.stagectl("out", job.mounts[0] / "d", tmp, status=None, cwd="/")
    assert [(path.name, path.read_text()) for path in precious.iterdir()] == [("f", "mine\n")]


def test_no_file_that_an_option_names_is_reached_by_a_planted_link(victim, stranger, tmp, precious, start_job):
    job = start_job(1, host=victim)
    victim.run("sh", "-ec", "echo '# mine' > f", cwd=precious)
    stranger.run("sh", "-ec", f"ln -s {precious}/f f; ln -s {precious} d", cwd=tmp)
    mount, store = job.mounts[0], victim.mkdir(precious.parent / "own")
    start = ["run", "--mount", store / "m", "--store", store]
    said = [victim.stagectl(*words, status=None, cwd="/").stderr for words in (
        ["in", "--manifest", tmp / "f"], ["prefetch", "--list", tmp / "f"],
        ["rescue", "--hosts", f"@{tmp}/f", store, store / "saved"], ["rescue", tmp / "d", store / "saved"],
        ["report", mount, "--html", tmp / "f"], ["report", mount, "--html", tmp / "d/new"],
        [*start, "--report", tmp / "f", "--", "true"], [*start, "--report", tmp / "d/sub/new", "--", "true"],
        [*start, "--chdir", tmp / "d", "--", "touch", "new"])]
    assert os.listdir(precious) == ["f"] and (precious / "f").read_text() == "# mine\n"
    assert [text for text in said if "another user" not in text] == []


@pytest.mark.root("to close a directory to a plain user")
def test_an_option_may_name_a_file_here_though_the_way_here_is_closed(plain_user, scratch, start_job):
    job = start_job(1, host=plain_user)
    here = plain_user.mkdir(scratch / "closed/here")
    os.chown(here.parent, 0, 0)
    here.parent.chmod(0o700)
    as_user = plain_user.prefix.index("setpriv")
    run(*plain_user.prefix[:as_user], "env", "-C", here, *plain_user.prefix[as_user:], plain_user.programs["stagectl"],
        "report", job.mounts[0], "--html", "page")
    assert "<html" in (here / "page").read_text()


@pytest.mark.parametrize("direction", ["in", "out"])
def test_dereference_follows_no_planted_link(victim, stranger, tmp, precious, start_job, direction):
    job = start_job(1, host=victim)
    victim.run("sh", "-ec", "echo secret > f", cwd=precious)
    stranger.run("sh", "-ec", f"ln -s {precious}/f file; ln -s {precious} dir", cwd=tmp)
    victim.run("sh", "-ec", f"ln -s {precious}/f own; ln -s file second", cwd=tmp)
    victim.run("sh", "-ec", f"mkdir links; ln -s {tmp}/file {tmp}/dir {tmp}/own {tmp}/second links", cwd=job.mounts[0])
    source, target = (tmp, job.mounts[0] / "got") if direction == "in" else (job.mounts[0] / "links", precious / "got")
    said = job.stagectl(direction, "--dereference", source, target, status=1).stderr
    assert victim.run("ls", target).stdout == "own\n" and said.count("another user") == 3


def test_an_option_may_name_an_own_link_or_a_pipe(plain_user, tmp, start_job):
    job = start_job(1, host=plain_user)
    plain_user.run("sh", "-ec", "ln -s page link; ln -s /dev/fd/1 output", cwd=tmp)
    job.stagectl("report", job.mounts[0], "--html", tmp / "link", cwd="/")
    assert "<html" in (tmp / "page").read_text()
    words = [plain_user.programs["stagectl"], "report", job.mounts[0], "--html", tmp / "output"]
    assert "<html" in plain_user.run("sh", "-c", '"$@" | cat', "sh", *words, cwd="/").stdout


def slurm_script(name, scratch, **settings):
    lines = {"LOG": scratch / "scripts.log", "START_SECONDS": 0, "STOP_SECONDS": 0, **settings}
    (scratch / "settings").write_text("".join(f"{key}={value}\n" for key, value in lines.items()))
    run(SOURCE / "tools/slurm" / name, env={"STAGEFS_SLURM_SETTINGS": scratch / "settings", "SLURM_JOB_ID": 7,
                                            "SLURM_JOB_UID": STRANGER, "SLURM_JOB_CONSTRAINTS": "stagefs",
                                            "SLURM_JOB_NODELIST": "n1"})
    return (scratch / "scripts.log").read_text()


@pytest.mark.parametrize("parent", ["", "theirs", "link"])
def test_the_prolog_gives_away_no_directory(parent, stranger, tmp, scratch):
    (scratch / "precious/7").mkdir(parents=True)
    stranger.run("sh", "-ec", "mkdir theirs; ln -s ../precious link; ln -s ../precious/7 7; "
                 "ln -s ../../precious/7 theirs/7", cwd=tmp)
    log = slurm_script("prolog", scratch, MOUNT_PARENT=tmp / parent, PATH="/usr/sbin:/usr/bin")
    assert (scratch / "precious/7").stat().st_uid == 0 and "MOUNT_PARENT" in log


@pytest.mark.slow
def test_the_epilog_acts_as_the_user_who_cannot_hold_it_up(stranger, tmp, scratch):
    (scratch / "precious").mkdir()
    (scratch / "precious/file").touch()
    store = f"stagefs-{STRANGER}-node0-abcdef"
    stranger.run("sh", "-ec", f"mkdir {store}; ln -s {scratch}/precious/new {store}/spared; "
                 f"ln -s {scratch}/precious {store}/data; ln -s {scratch}/precious stagefs-0-node0-abcdef", cwd=tmp)
    # As if the user had stopped the command, which is theirs to do.
    script(Path(public_directory(scratch / "bin") / "touch"), '/usr/bin/touch "$@"; kill -STOP $$')
    slurm_script("epilog", scratch, STORES=f"({tmp})", KEEP_MINUTES=0, PATH=f"{scratch}/bin:/usr/sbin:/usr/bin")
    assert os.listdir(scratch / "precious") == ["file"]


def test_the_epilog_evaluates_nothing_that_the_user_says(stranger, tmp, scratch):
    stranger.run("mkdir", tmp / f"stagefs-{STRANGER}-node0-abcdef")
    # As if the user had traced the command, which is theirs to do.
    script(public_directory(scratch / "bin") / "stat", f"echo 'STORES[$(touch {scratch}/ran)0]'")
    slurm_script("epilog", scratch, STORES=f"({tmp})", PATH=f"{scratch}/bin:/usr/sbin:/usr/bin")
    assert not (scratch / "ran").exists()


@pytest.mark.slow
def test_the_epilog_does_not_wait_for_output_that_the_user_keeps_open(stranger, tmp, scratch):
    stranger.run("mkdir", tmp / f"stagefs-{STRANGER}-node0-abcdef")
    # The child ends when the test does, or else after 20 s.
    script(public_directory(scratch / "bin") / "stat",
           f'[ "$2" = %i ] || exit 1\n(timeout 20 sh -c "until [ -e {tmp}/ended ]; do sleep 0.1; done"; '
           f'touch {tmp}/left) &')
    slurm_script("epilog", scratch, STORES=f"({tmp})", PATH=f"{scratch}/bin:/usr/sbin:/usr/bin")
    waited = (tmp / "left").exists()
    (tmp / "ended").touch()
    wait_until((tmp / "left").exists, "the child has ended")
    assert not waited


def test_the_check_for_planted_links_changes_no_paths_meaning(start_job, scratch):
    job = start_job(1)
    (scratch / "file").write_text("kept")
    for typed in ("file/", "file/."):
        job.stagectl("report", job.mounts[0], "--html", typed, cwd=scratch, status=1)
    assert (scratch / "file").read_text() == "kept"
    job.stagectl("report", job.mounts[0], "--html", "/proc/self/cwd/../io.html", cwd=job.logs)
    assert (job.directory / "io.html").exists()


def test_a_mount_point_on_which_another_users_job_is_starting_is_busy(plain_user, stranger, tmp, scratch):
    options = ["--mount", tmp / "bb", "--store", tmp]
    # The first job's daemon makes the mount point, and never gets the next order.
    launcher = script(scratch / "launch", """shift; sed -u '/"open"/d' | "$@\"""")
    first = plain_user.start(plain_user.programs["stagectl"], "up", *options, "--hosts", "a", "--launcher",
                             f"{launcher} {{host}}", stderr=subprocess.DEVNULL)
    try:
        wait_until((tmp / "bb").exists, "the first job has made the mount point")
        assert "is busy" in stranger.stagectl("up", *options, status=1).stderr
    finally:
        first.terminate()
        first.wait()
