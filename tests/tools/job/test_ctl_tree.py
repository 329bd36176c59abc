"""Starting and stopping through a tree, and through a launcher that starts all nodes at once."""

import json
import os
import signal
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import leftovers
from harness.connections import peers
from harness.host import HERE, stagectl, wait_until
from harness.signals import kill, stopped
from harness.stagectl import daemons, one_message, run_processes, script, tree

COUNT = 12  # three levels, with a fan-out of 2


@pytest.fixture
def words(scratch, store, cleanup):
    """words(body): an `up` whose launcher notes who ran it for which host, runs `body`, and then the program."""
    def make(body="", *options):
        launcher = script(scratch / "launch", f"""host=$1; shift
            echo "${{ON:-top}}@$PPID $host" >> {scratch}/calls
            {body}
            ON=$host exec "$@" """)
        return ["up", "--hosts", f"h[0-{COUNT - 1}]", "--launcher", f"{launcher} {{host}}", "--fan-out", "2",
                "--mount", scratch / "m/{node}", "--store", store, *options]

    cleanup.callback(stagectl, "down", scratch / "m/0", "--force", "--discard", status=None)
    return make


def calls(scratch):
    return [line.split() for line in (scratch / "calls").read_text().splitlines()]


def nodes_of(mount, status=0):
    return json.loads(stagectl("status", mount, "--json", status=status).stdout)["nodes"]


def assert_nothing_left(scratch):
    wait_until(lambda: not daemons(), "daemons and hubs have gone", 5)
    assert set(tree(scratch)) <= {"calls", "launch", "store"} and not leftovers.mounts(scratch)


def test_no_host_runs_more_launchers_than_the_fan_out(words, scratch):
    assert stagectl(*words()).stderr == ""
    hosts = [f"h{node}" for node in range(COUNT)]
    assert sorted(host for _, host in calls(scratch)) == sorted(hosts)
    assert max(Counter(caller for caller, _ in calls(scratch)).values()) == 2
    nodes = nodes_of(scratch / "m/7")
    assert [node["host"] for node in nodes] == hosts
    assert all(f"ON={node['host']}\0" in leftovers.proc_file(node["pid"], "environ") for node in nodes)
    (scratch / "m/11/f").write_text("far")
    with open(scratch / "m/5/f") as busy:
        one_message(stagectl("down", scratch / "m/0", status=1), "node 5 (h5)", "busy")
        assert busy.read() == "far"
    assert "1 written file" in stagectl("down", "--discard", scratch / "m/3").stderr
    assert_nothing_left(scratch)


def test_the_caller_launches_what_nodes_may_not(words, scratch):
    done = stagectl(*words('[ "$ON" ] && { echo "Permission denied" >&2; exit 255; }'))
    assert "--fan-out all" in done.stderr and len(leftovers.mounts(scratch)) == COUNT
    stagectl("down", scratch / "m/0")
    (scratch / "calls").unlink()
    assert stagectl(*words("", "--fan-out", "all")).stderr == ""
    assert len({caller for caller, _ in calls(scratch)}) == 1
    stagectl("down", scratch / "m/0")
    assert_nothing_left(scratch)


@pytest.mark.parametrize("node, body, cause", [
    (5, 'echo "no route" >&2; exit 255', 'exit status 255, saying "no route"'),
    (6, 'echo "no route" >&2; exit 255', 'exit status 255, saying "no route"'),  # a hub
    (5, 'sed -u "/\\"join\\"/Q" | "$@"; exit 3', "ended early with exit status 3"),
    (6, 'sed -u "/\\"join\\"/Q" | "$@"; exit 3', "ended early with exit status 3"),
    pytest.param(5, "exec sleep 100", "no answer in 1 s", marks=pytest.mark.slow),
])
def test_a_failure_deep_in_the_tree_is_named_and_undone(node, body, cause, words, scratch):
    before = run_processes()
    patience = ["--start-timeout", "1s"] if "no answer" in cause else []
    done = stagectl(*words(f"if [ $host = h{node} ]; then {body}; fi", *patience), status=1)
    one_message(done, f"node {node} (h{node})", cause)
    assert_nothing_left(scratch)
    wait_until(lambda: run_processes() == before, "all that up started has gone", 2)


def test_a_refusal_deep_in_the_tree(words, scratch):
    (scratch / "m/10/kept").mkdir(parents=True)
    one_message(stagectl(*words(), status=1), "node 10 (h10)", "not empty")
    assert tree(scratch / "m") == ["10", "10/kept"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_tree_is_undone(number, words, scratch):
    before = run_processes()
    process = HERE.start(HERE.programs["stagectl"], *words("[ $host = h11 ] && exec sleep 100"),
                         stderr=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: (scratch / "calls").exists() and len(calls(scratch)) == COUNT, "all launchers run")
    process.send_signal(number)
    assert process.wait() != 0
    wait_until(lambda: run_processes() == before, "all that up started has gone", 5)
    assert_nothing_left(scratch)


def test_nodes_below_dead_ones_are_still_asked_and_stopped(words, scratch):
    stagectl(*words())
    nodes, dead = nodes_of(scratch / "m/0"), [1, 6, 7]
    kill(*(nodes[node]["pid"] for node in dead))
    assert [node["node"] for node in nodes_of(scratch / "m/0", status=1) if node["state"] != "up"] == dead
    assert stagectl("down", scratch / "m/0", "--discard").stderr.count("did not answer") == 3
    assert_nothing_left(scratch)


def test_statfs_and_report_count_the_nodes_below_dead_ones(words, scratch):
    def size_in_nodes():
        space = os.statvfs(scratch / "m/0")
        return round(space.f_blocks * space.f_frsize / (64 << 20))

    stagectl(*words("", "--capacity", "64M"))
    assert size_in_nodes() == COUNT
    (scratch / "m/11/f").write_text("far")
    nodes, dead = nodes_of(scratch / "m/0"), [1, 6, 7]
    kill(*(nodes[node]["pid"] for node in dead))
    assert size_in_nodes() == COUNT - len(dead)
    report = json.loads(stagectl("report", "--json", scratch / "m/0", status=None).stdout)
    assert [(file["path"], file["nodes"]) for file in report["files"]] == [("/f", 1)]


@pytest.mark.slow
def test_a_silent_relay_hides_no_node_below_it_and_keeps_the_stores(words, scratch):
    stagectl(*words("", "--capacity", "64M", "--timeout", "3s"))
    nodes, silent = nodes_of(scratch / "m/0"), [6, 7]  # a relay, and the first relay below it
    with stopped(*(nodes[node]["pid"] for node in silent)):
        space = os.statvfs(scratch / "m/0")
        assert round(space.f_blocks * space.f_frsize / (64 << 20)) == COUNT - len(silent)
        assert [node["node"] for node in nodes_of(scratch / "m/0", status=1) if node["state"] != "up"] == silent
        done = stagectl("down", scratch / "m/0", status=1)
        kill(*(nodes[node]["pid"] for node in silent))
    assert done.stderr.count("did not answer") == len(silent)
    wait_until(lambda: not daemons(), "the nodes that answered have stopped")
    stagectl(*words("", "--resume"))
    assert len(nodes_of(scratch / "m/0")) == COUNT


@pytest.mark.slow
def test_statfs_pings_the_nodes_below_a_silent_relay_before_that_is_lost(start_job):
    """Else their timeouts would begin only when the relay's has ended."""
    job, relay, below = start_job(34, "--timeout", "120s"), 17, set(range(18, 25))
    os.statvfs(job.mounts[0])
    with ThreadPoolExecutor(1) as pool, stopped(job.pids[relay]):
        space = pool.submit(os.statvfs, job.mounts[0])
        wait_until(lambda: below <= peers(job, 0), "node 0 has connected to them")
    assert space.result().f_blocks


def test_an_unsaved_file_below_a_relay_keeps_the_stores(words, scratch):
    stagectl(*words())
    (scratch / "m/11/f").write_text("far")
    assert "/f" in stagectl("down", scratch / "m/0", status=1).stderr
    stagectl(*words("", "--resume"))
    assert (scratch / "m/0/f").read_text() == "far"


def at_once(scratch, store, body):
    """An `up` of three nodes whose launcher, like pbsdsh, passes on neither input nor environment."""
    launcher = script(scratch / "launch", f"""
        start() {{ env -i $(env | grep -E '^(STAGEFS_TEST_RUN|[A-Z]*SAN_OPTIONS|PATH)=') "$@" < /dev/null; }}
        {body}
        wait""")
    return ["up", "--nodes", "3", "--launcher", launcher, "--mount", scratch / "m/{node}", "--store", store]


def test_a_launcher_for_all_nodes_needs_only_output_and_lets_no_stranger_in(scratch, store, cleanup):
    cleanup.callback(stagectl, "down", scratch / "m/0", "--force", "--discard", status=None)
    heard = scratch / "calls"
    body = f"""start "$@" | tee {heard} &
        until [ -e {scratch}/go ]; do sleep 0.01; done; rm {scratch}/go
        echo Welcome; start "$@" & start "$@" &"""
    process = HERE.start(HERE.programs["stagectl"], *at_once(scratch, store, body))
    wait_until(lambda: heard.exists() and heard.read_text().endswith("}\n"), "the first daemon listens")
    arrival = json.loads(heard.read_text().partition("@stagefsd ")[2])
    assert arrival["addresses"] == ["127.0.0.1"]
    with socket.create_connection(("127.0.0.1", arrival["port"])) as stranger:
        stranger.sendall(bytes(24) + (6).to_bytes(4, "big") + b"--node" + bytes(17))
        assert len(stranger.makefile("rb").read()) == 24 + 4 + 17  # a header and one empty frame, then the end
    (scratch / "go").touch()
    assert process.wait() == 0
    script(scratch / "launch", '"$@" & "$@" & "$@" & wait')
    kill(nodes_of(scratch / "m/0")[1]["pid"])
    assert heard.read_text().count("@stagefsd") == 1
    stagectl("down", scratch / "m/0", "--discard")
    assert_nothing_left(scratch)


@pytest.mark.parametrize("body, cause", [
    ("echo 'no free slots' >&2; exit 1", 'ended early with 0 of 3 daemons started, saying "no free slots"'),
    ('start "$@" & start "$@" &', "timed out with 2 of 3"),
    ('export PMI_SIZE=8; "$@"', "starts 8 processes, but the job has 3 nodes"),
])
def test_a_launcher_for_all_nodes_that_starts_others(body, cause, scratch, store):
    one_message(stagectl(*at_once(scratch, store, body), "--start-timeout", "1s", status=1), cause)
    assert_nothing_left(scratch)


def test_a_launcher_for_all_nodes_may_print_after_up_has_ended(scratch, store, cleanup):
    cleanup.callback(stagectl, "down", scratch / "m/0")
    stagectl(*at_once(scratch, store, f"""start "$@" & start "$@" & start "$@" &
        until [ -e {scratch}/go ]; do sleep 0.01; done
        echo late && echo late >&2 && touch {scratch}/survived"""))
    (scratch / "go").touch()
    wait_until((scratch / "survived").exists, "the launcher has printed", 5)
