"""Stage-outs that meet a fault before the job has recorded them: `down` must still keep what they were to save."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from harness.host import HERE, stagectl, wait_until
from harness.leftovers import proc_file
from harness.staging import kill, start, texts, write


def pause(cleanup, pid):
    """Returns the function that lets the daemon go on."""
    def go_on():
        if os.path.exists(f"/proc/{pid}"):
            os.kill(pid, signal.SIGCONT)

    os.kill(pid, signal.SIGSTOP)
    cleanup.callback(go_on)
    wait_until(lambda: "State:\tT" in proc_file(pid, "status"), "the daemon has stopped")
    return go_on


def has_socket(pid):
    """Of its own: a standard stream may be one too. Descriptors come and go while they are listed."""
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if int(fd.name) > 2 and os.readlink(fd).startswith("socket:"):
                return True
    return False


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_one_that_finds_the_daemons_dead(options, scratch, start_job):
    job = start_job(1)
    write(job.mounts[0], {"d/f": "precious"})
    kill(job, 0)
    stagectl("out", "--async", job.mounts[0] / "d", scratch / "d", status=1)
    job.up("--resume")
    assert "a stage-out failed" in job.down(*options, status=1).stderr
    job.up("--resume")
    assert texts(job.mounts[0]) == {"d/f": "precious"}
    assert "a stage-out failed" in job.down(status=1).stderr


def test_one_that_only_a_dead_jobs_down_has_heard_of(scratch, start_job):
    job = start_job(1)
    write(job.mounts[0], {"d/f": "precious"})
    kill(job, 0)
    stagectl("out", job.mounts[0] / "d", scratch / "d", status=1)
    job.down(status=1)
    job.up("--resume")
    assert "/d was not staged out" in job.down(status=1).stderr
    job.up("--resume")
    stagectl("out", job.mounts[0] / "d", scratch / "d")
    job.down()


def test_one_on_a_node_whose_job_is_resumed_from_elsewhere(scratch, make_cluster, start_job):
    cluster = make_cluster(1)
    job, node = start_job(cluster, host=cluster.login), cluster.nodes[0]
    write(node.path(job.mounts[0]), {"d/f": "precious"})
    kill(job, 0)
    node.stagectl("out", job.mounts[0] / "d", scratch / "d", status=1)
    job.up("--resume")
    assert "bb/d was not staged out" in node.stagectl("down", job.mounts[0], status=1).stderr


def test_one_whose_launcher_fails_and_is_repeated(scratch, make_cluster, start_job):
    cluster = make_cluster(1)
    enter = cluster.launcher.split()[0]
    job = start_job(cluster, "--launcher", f"""sh -c 'test ! -e {scratch}/fail && exec {enter} $0 "$@"' {{host}}""",
                    host=cluster.login)
    write(cluster.nodes[0].path(job.mounts[0]), {"d/f": "precious", "e/g": "precious too"})
    (scratch / "fail").touch()
    for name in "de":
        assert "cannot reach the job" in job.stagectl("out", job.mounts[0] / name, scratch / name, status=1).stderr
    (scratch / "fail").unlink()
    job.stagectl("out", job.mounts[0] / "d", scratch / "d")
    said = job.down(status=1).stderr
    assert "bb/e was not staged out" in said and "bb/d" not in said


@pytest.mark.slow
def test_one_whose_leader_has_just_stopped(scratch, cleanup, start_job):
    job = start_job(2, "--timeout", "2s")
    write(job.mounts[1], {"d/f": "precious"})
    # The daemon takes node 0 for the leader if it has heard from it within a twentieth of the timeout.
    os.stat(job.mounts[1] / "d"), os.listdir(job.mounts[1])
    go_on = pause(cleanup, job.pids[0])
    stagectl("out", job.mounts[1] / "d", scratch / "d", status=None)
    go_on()
    assert texts(scratch / "d") == {"f": "precious"}


@pytest.mark.slow
def test_a_link_that_was_out_of_reach_is_not_taken_for_the_results(scratch, cleanup, start_job):
    job = start_job(2, "--timeout", "1s")
    bb = write(job.mounts[0], {"d/f": "precious", "slow": bytes(1 << 20) + b"x" * (8 << 20)})
    (job.mounts[1] / "latest").symlink_to("d")
    go_on = pause(cleanup, job.pids[1])
    ahead = start("out", "--bwlimit", "1K", bb / "slow", scratch / "out/saved/slow")
    number = start("out", bb / "latest", scratch / "out")
    go_on()
    wait_until(lambda: job.status(None)["nodes"][1]["state"] == "up", "the node is back")
    stagectl("cancel", "--mount", bb, ahead)
    assert "repeat the command" in stagectl("wait", "--mount", bb, number, status=1).stderr
    stagectl("out", bb / "latest", scratch / "out")
    stagectl("out", bb / "slow", scratch / "slow")
    assert texts(scratch / "out") == {"f": "precious"}
    job.down()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_one_that_is_ended_while_it_waits_for_a_node(number, scratch, start_job, cleanup):
    job = start_job(2, "--timeout", "2m")
    write(job.mounts[1], {"d/f": "precious"})
    go_on = pause(cleanup, job.pids[1])
    with HERE.start(HERE.programs["stagectl"], "out", job.mounts[1] / "d", scratch / "d") as waiting:
        wait_until(lambda: has_socket(waiting.pid) and "State:\tS" in proc_file(waiting.pid, "status"),
                   "it waits for its daemon")
        waiting.send_signal(number)
    go_on()
    assert "a stage-out failed" in job.down(status=1).stderr
    job.up("--resume")
    stagectl("out", job.mounts[0] / "d", scratch / "d")
    job.down()
