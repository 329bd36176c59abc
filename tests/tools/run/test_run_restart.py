"""`stagectl run` notices a lost node, stops the command, and with --spares or --restarts starts it again."""

import os

import pytest

from harness import leftovers
from harness.host import HERE, stagectl

# Arguments: the signal, and the node whose daemon gets it.
HIT = f"""hit() {{
    pid=$({HERE.programs['stagectl']} status $STAGEFS_MOUNT | awk -v node=$2 '$1 == node {{print $4}}'); kill -$1 $pid
}}
"""


@pytest.fixture
def run(scratch, cleanup):
    """run(script, *options): on three nodes, in the directory of their mounts m0 to m2. Results go to `out`."""
    (scratch / "store").mkdir()
    cleanup.callback(stagectl, "down", scratch / "m0", "--force", "--discard", status=None)

    def run(script, *options, nodes=("--nodes", 3), status=0):
        done = stagectl("run", *nodes, "--mount", scratch / "m{node}", "--store", scratch / "store", "--timeout", "2s",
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
