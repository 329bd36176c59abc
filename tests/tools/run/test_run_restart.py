"""`stagectl run` notices a lost node, stops the command, and with --spares or --restarts starts it again."""

import os
from subprocess import PIPE

import pytest

from harness import leftovers
from harness.host import HERE, stagectl
from harness.runs import write_script

# Arguments: the signal, and the node whose daemon gets it.
HIT = f"""hit() {{
    pid=$({HERE.programs['stagectl']} status $STAGEFS_MOUNT | awk -v node=$2 '$1 == node {{print $4}}'); kill -$1 $pid
    while [ $1 = STOP ] && grep -h ^State /proc/$pid/task/*/status | grep -qv stopped; do sleep 0.01; done
}}
"""


@pytest.fixture
def run(scratch, cleanup):
    """run(script, *options): on three nodes, in the directory of their mounts m0 to m2. Results go to `out`."""
    (scratch / "store").mkdir()
    cleanup.callback(stagectl, "down", scratch / "m0", "--force", "--discard", status=None)

    def run(script, *options, nodes=("--nodes", 3), timeout=2, status=0):
        done = stagectl("run", *nodes, "--mount", scratch / "m{node}", "--store", "store", "--timeout", timeout,
                        "--out", scratch / "m0", scratch / "out", *options, "--", "bash", "-c", HIT + script,
                        cwd=scratch, status=status)
        assert not leftovers.mounts(scratch)
        return done

    return run


def test_a_command_that_hangs_is_stopped_and_what_is_whole_is_saved(run, scratch):
    done = run("echo whole >m1/a; trap 'exit 0' TERM; hit KILL 2; sleep 1000 & wait", "--grace", "0.3", status=125)
    assert done.stderr.index(") is lost") < done.stderr.index("stopping the command")
    assert (scratch / "out/a").read_text() == "whole\n" and len(os.listdir(scratch / "store")) == 3


@pytest.mark.medium
def test_a_node_that_is_back_in_time_stops_nothing(run, scratch):
    script = """said() { until grep -q "$1" said; do sleep 0.05; done; }
        hit STOP 2; said 'node 2 .* is lost'; kill -CONT $pid; said 'is back'; exit 3"""
    with open(scratch / "said", "w") as said:
        process = HERE.start(HERE.programs["stagectl"], "run", "--nodes", 3, "--mount", "m{node}", "--store", "store",
                             "--timeout", "2s", "--grace", "10m", "--", "bash", "-c", HIT + script, cwd=scratch,
                             stderr=said)
    assert process.wait(60) == 3, (scratch / "said").read_text()


@pytest.mark.slow
def test_a_node_that_is_busy_while_the_command_is_stopped_is_waited_for(run, scratch):
    script = """trap 'echo last >m2/a; exit 3' TERM; hit STOP 2
        (env -i sh -c "kill -USR1 $PPID; sleep 3.5; kill -CONT $pid" &)
        sleep 1000 & wait"""
    assert "is lost" not in run(script, timeout=600, status=3).stderr
    assert (scratch / "out/a").read_text() == "last\n"


@pytest.mark.slow
def test_sigterm_waits_out_no_timeout_while_a_node_waits_for_its_silent_partner(run, scratch):
    """That is node 0, whose daemon `run` asks. Node 2 is still connecting to the lost one when its stand-in starts."""
    script = """mkdir m0/d m0/own; echo kept >m1/d/a; stat -f m1; hit STOP 1
        mkdir m0/own/waits &
        until grep -q request_wait_answer /proc/$!/wchan; do sleep 0.01; done
        kill -TERM $PPID; sleep 1000"""
    run(script, "--copies", 2, timeout=600, status=125)
    assert (scratch / "out/d/a").read_text() == "kept\n"


@pytest.mark.medium
def test_ranks_that_had_no_daemon_are_killed_before_the_next_turn(make_cluster, scratch, cleanup):
    """As on a real cluster, the second host has processes of its own, and the first cannot see the rank there."""
    cluster = make_cluster(2)
    holder = cluster.nodes[1].start("unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", "echo; read -r x",
                                    stdin=PIPE, stdout=PIPE)
    cleanup.callback(holder.communicate)
    holder.stdout.readline()
    enter = f"nsenter -t{holder.pid} -m -n -u --pid=/proc/{holder.pid}/ns/pid_for_children"
    launcher = write_script(scratch / "rsh", f'#!/bin/sh\n[ $1 = n1 ] || enter="{enter}"\nshift\nexec $enter "$@"\n')
    script = f"""cd {scratch}
        [ $STAGEFS_RESTART = 1 ] && exec flock -n lock true
        {enter} flock -F {scratch}/lock sleep 1000 &>/dev/null &
        while flock -n lock true; do sleep 0.01; done
        mount -t tmpfs none /proc/$(cat /proc/$!/task/$!/children)
        kill -KILL $!
        pid=$({HERE.programs['stagectl']} status $STAGEFS_MOUNT | awk '$1 == 1 {{print $4}}')
        {enter} sh -c "kill -KILL $pid"
        exit 1"""
    cluster.nodes[0].stagectl("run", "--hosts", "n1,n2", "--launcher", f"{launcher} {{host}}", "--copies", 1,
                              "--restarts", 1, "--mount", cluster.disk / "bb", "--store", cluster.disk, "--",
                              "bash", "-c", script)


def test_restarts_are_counted_and_only_for_a_lost_node(run, scratch):
    script = 'echo $STAGEFS_RESTART $STAGEFS_HOSTS >>m0/log; [ $STAGEFS_RESTART = 1 ] || hit KILL 1; exit 3'
    done = run(script, "--copies", 1, "--restarts", 5, status=3)
    assert (scratch / "out/log").read_text() == f"0 {os.uname().nodename}\n1 {os.uname().nodename}\n"
    assert "restart 1 of at most 5" in done.stderr


@pytest.mark.parametrize("words, message", [
    ("--spares 1", "needs --hosts or a batch job"), ("--spares 1 --nodes 3", "give --restarts"),
    ("--spares 1 --hosts a,b,c --copies 1", "needs --copies 2"), ("--spares 2 --hosts a,b,c", "at least 4 hosts"),
    ("--spares=-1", "bad --spares"), ("--restarts many", "bad --restarts"),
])
def test_spares_that_cannot_work_are_refused(run, words, message):
    assert message in run("true", *words.split(), nodes=(), status=2).stderr


@pytest.mark.medium
def test_a_spare_that_has_failed_is_passed_over(make_cluster, scratch):
    """The launcher does not know the first spare."""
    cluster = make_cluster(4)
    mount = cluster.disk / "bb"
    script = f"""
        host=$(echo $STAGEFS_HOSTS | cut -d, -f2)
        {cluster.rsh} $host "echo $STAGEFS_HOSTS >{mount}/$STAGEFS_RESTART"
        [ $STAGEFS_RESTART = 1 ] && exit
        hit KILL 1
        exit 1"""
    done = cluster.nodes[0].stagectl(
        "run", "--hosts", "n1,n2,n3,gone,n4", "--spares", 2, "--launcher", cluster.launcher, "--mount", mount,
        "--store", cluster.disk, "--out", mount, scratch / "out", "--", "bash", "-c", HIT + script)
    assert "the spare gone takes the place of node 1" in done.stderr
    assert {path.name: path.read_text() for path in (scratch / "out").iterdir()} == {
        "0": "n1,n2,n3\n", "1": "n1,n4,n3\n"}


@pytest.mark.medium
def test_after_the_last_restart_all_is_saved_from_the_second_copy(run, scratch):
    script = "mkdir -p m1/d; echo kept >m1/d/$STAGEFS_RESTART; hit KILL 1; rm -rf store/*-node1-*; exit 3"
    said = run(script, "--restarts", 1, "--out", "m0/d/*", "matched", status=125).stderr
    assert "no restart is left" in said and "cannot list" not in said
    for saved in scratch / "out/d", scratch / "matched":
        assert {path.name: path.read_text() for path in saved.iterdir()} == {"0": "kept\n", "1": "kept\n"}
