"""Rounds of faults on a job of four hosts, under the workload of chaos_lane.py."""

import collections
import os
import random
import re
import signal
import time
from datetime import datetime, timezone

import chaos_lane
from chaos_lane import DIRECTORIES, FIXTURES, FORK, NODES, NOWHERE, Board, digest, lock_path, quiet_directory
from chaos_model import Wrong
from harness import leftovers
from harness.disks import Tmpfs
from harness.files import error_of
from harness.host import wait_until

KEPT_VERSION = re.compile(r"\.(prev|conflict-[0-9a-f]{8})$")
TIMEOUT_S = 0.5
# One call may need several lost nodes in turn, wait for a lease, and queue behind other lanes' calls in the kernel.
BOUND_S = 10 * TIMEOUT_S + 10
LANES = 4
LAYOUTS = ["auto", "stripe", "auto", "local"]
FAULTS = {"kill": 5, "kill all": 1, "stop": 3, "cut": 3, "fill": 2, "fill all": 1}
# A lasting fault stays until each lane has made this many calls, so a call that waits for its end is found out.
CALLS_IN_A_LASTING_FAULT = 20


class LaneProcess:
    def __init__(self, number, seed, mounts, bound_s, passthrough):
        self.number, self.bound_s = number, bound_s
        self.board = Board()
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=chaos_lane.serve,
                                    args=(theirs, number, seed, mounts, self.board, bound_s, passthrough))
        self.process.start()
        theirs.close()
        self.busy = False
        self.calls, self.since = 0, 0

    def begin(self, *request):
        self.pipe.send(request)
        self.busy, self.since = True, time.monotonic()

    def is_held_by_a_stopped_daemon(self):
        node = self.board.node.value
        return node != NOWHERE and self.board.stopped_nodes[node]

    def check_bound(self):
        if self.calls != self.board.calls.value or self.is_held_by_a_stopped_daemon():
            self.calls, self.since = self.board.calls.value, time.monotonic()
        if time.monotonic() - self.since > self.bound_s:
            raise Wrong(f"lane {self.number}: a call on node {self.board.node.value} has taken over {self.bound_s} s: "
                        f"{leftovers.proc_file(self.process.pid, 'stack')}")

    def finish(self):
        while not self.pipe.poll(0.05):
            self.check_bound()
        self.busy = False
        result, fault = self.pipe.recv()
        if fault:
            raise Wrong(f"lane {self.number}: {fault}")
        return result

    def ask(self, *request):
        self.begin(*request)
        return self.finish()


class Chaos:
    def __init__(self, cluster, start_job, seed, options=(), backing=None, bound_s=BOUND_S, timeout_s=TIMEOUT_S):
        self.cluster, self.backing, self.seed = cluster, backing, seed
        self.disks = [Tmpfs(node, cluster.disk / "store", "size=96m") for node in cluster.nodes]
        options = [*options, "--backing", backing] if backing else options
        self.job = start_job(cluster, "--timeout", f"{timeout_s}s", *options)
        self.mounts = [node.path(self.job.mounts[0]) for node in cluster.nodes]
        self.populate()
        passthrough = "--no-passthrough" not in options
        self.lanes = [LaneProcess(number, seed, self.mounts, bound_s, passthrough) for number in range(LANES)]
        self.random = random.Random(seed)
        self.events = collections.deque(maxlen=60)
        self.counts = collections.Counter()
        self.round = 0

    def populate(self):
        for node, mount, directory, layout in zip(self.cluster.nodes, self.mounts, DIRECTORIES, LAYOUTS):
            (mount / directory).mkdir()
            node.stagectl("layout", self.job.mounts[0] / directory, layout)
            for name in FIXTURES:
                (mount / directory / name).touch()
        for number in range(LANES):
            (self.mounts[number % NODES] / lock_path(number)).touch()
            (self.mounts[number % NODES] / quiet_directory(number)).mkdir()

    def note(self, what):
        self.events.append((time.time(), what))

    def signal(self, node, number):
        os.kill(self.job.pids[node], number)

    def mark_stopped(self, node, stopped):
        for lane in self.lanes:
            lane.board.stopped_nodes[node] = stopped

    def inflict(self, fault, node):
        self.note(f"{fault} {node}")
        self.counts[fault] += 1
        for lane in self.lanes:
            lane.board.nodes_lost.value |= not fault.startswith("fill")
        for node in range(NODES) if fault.endswith("all") else [node]:
            if fault.startswith("kill"):
                self.signal(node, signal.SIGKILL)
            elif fault.startswith("fill"):
                self.disks[node].fill()
            elif fault == "stop":
                self.mark_stopped(node, True)
                self.signal(node, signal.SIGSTOP)
            else:
                self.cluster.set_link(self.cluster.names[node], False)

    def mend(self, faults):
        """A disk stays full while its node is restarted; a node that is restarted must be able to reach the others."""
        killed = set()
        for fault, node in faults:
            if fault == "stop":
                self.signal(node, signal.SIGCONT)
                self.mark_stopped(node, False)
            elif fault == "cut":
                self.cluster.set_link(self.cluster.names[node], True)
            elif fault.startswith("kill"):
                killed |= set(range(NODES)) if fault == "kill all" else {node}
        self.note("continued and reconnected")
        died = [node for node in range(NODES) if node not in killed and not leftovers.alive(self.job.pids[node])]
        assert not died, f"the daemons of nodes {died} have died by themselves"
        if killed:
            wait_until(lambda: not any(leftovers.alive(self.job.pids[node]) for node in killed), "daemons have died")
            if any(fault == "cut" for fault, _ in faults):
                self.forget_neighbours()
            self.job.up("--resume")
            self.note("resumed")
        for disk in self.disks:
            disk.unfill()

    def forget_neighbours(self):
        """While the cable was out, a host may have given up on an address, and then tries again only after a second."""
        for node in self.cluster.nodes:
            node.run("ip", "neighbour", "flush", "all")

    def watch(self, condition):
        while not condition():
            for lane in self.lanes:
                if lane.pipe.poll():
                    lane.finish()
                lane.check_bound()
            time.sleep(0.005)

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.watch(lambda: time.monotonic() > end)

    def outlast_calls(self):
        goals = {lane: lane.board.calls.value + CALLS_IN_A_LASTING_FAULT for lane in self.lanes}
        self.watch(lambda: all(lane.board.calls.value >= goal or lane.is_held_by_a_stopped_daemon()
                               for lane, goal in goals.items()))

    def start_lanes(self):
        for lane in self.lanes:
            lane.board.running.value = True
            lane.begin("run")

    def stop_lanes(self):
        for lane in self.lanes:
            lane.board.running.value = False
        for lane in self.lanes:
            lane.finish()

    def settle(self, closes_all=False):
        closes_all = closes_all or self.backing is not None
        for lane in self.lanes:
            lane.board.nodes_lost.value = False
            lane.begin("settle", closes_all)
        found = {path: value for lane in self.lanes for path, value in lane.finish().items()}
        wait_until(lambda: not self.job.stagectl("status", self.job.mounts[0], status=None).returncode,
                   "every node is up")
        if self.backing:
            self.compare_backing(found)
        return found

    def flush_leaves_no_temporary(self):
        self.job.stagectl("flush", self.job.mounts[0])
        return not list(self.backing.rglob(".stagefs-*"))

    def all_reach_all(self):
        """Each node judges for itself who is lost, and `status` shows only one's view. No xattr is ever cached."""
        return not any(error_of(os.listxattr, mount / directory) for mount in self.mounts for directory in DIRECTORIES)

    def compare_backing(self, found):
        wait_until(self.all_reach_all, "the nodes have taken each other back")
        # Every flush must succeed. But a removed file keeps a temporary name while it is open, and a close on a dead
        # mount takes a while to be noticed.
        wait_until(self.flush_leaves_no_temporary, "a flush leaves no temporary file")
        there = {str(path.relative_to(self.backing)): None if path.is_dir() else digest(path.read_bytes())
                 for path in self.backing.rglob("*") if not KEPT_VERSION.search(path.name)}
        # A file whose writer met a fault leaves the version before it. No other cause may leave one.
        conflicts = [line for log in self.job.logs.iterdir() for line in log.read_text().splitlines()
                     if "conflict: " in line and "was not closed in good order" not in line]
        if conflicts:
            raise Wrong(f"write-back took its own work for another's: {conflicts}")
        wanted = {**dict.fromkeys([*DIRECTORIES, *map(quiet_directory, range(LANES))]), **found,
                  **{f"{top}/{name}": digest(b"") for top in DIRECTORIES for name in FIXTURES}}
        for number in range(LANES):
            # A write under a lost lock may still land.
            wanted[lock_path(number)] = digest((self.mounts[0] / lock_path(number)).read_bytes())
        differences = {path: (there.get(path, "nothing"), wanted.get(path, "nothing")) for path in {*there, *wanted}
                       if there.get(path, "nothing") != wanted.get(path, "nothing")}
        if differences:
            raise Wrong(f"after a flush the backing directory has (this, in place of that): {differences}")

    def plan(self):
        kinds = self.random.choices(list(FAULTS), FAULTS.values(), k=self.random.choice([1, 1, 1, 2]))
        if "kill all" in kinds:
            kinds = ["kill all", *(kind for kind in kinds if kind.startswith("fill"))]
        return list(zip(kinds, self.random.sample(range(NODES), len(kinds))))

    def play(self, faults=None, lasting=None):
        """One round: [(fault, node)] strike in the midst of the workload and are mended; then all is checked."""
        faults = self.plan() if faults is None else faults
        lasting = self.random.random() < 0.4 if lasting is None else lasting
        self.round += 1
        self.note(f"round {self.round}: {faults}, {'lasting' if lasting else 'brief'}")
        self.start_lanes()
        for fault in faults:
            self.pause(self.random.uniform(0.02, 0.12))
            self.inflict(*fault)
        self.pause(self.random.uniform(0.02, 0.3))
        if lasting:
            if any(fault in ("stop", "cut") for fault, _ in faults):
                self.pause(TIMEOUT_S)
            self.outlast_calls()
        self.mend(faults)
        self.pause(0.08)
        self.stop_lanes()
        self.settle()

    def figures(self):
        answers = [lane.ask("figures") for lane in self.lanes]
        calls = sum((counts for counts, _ in answers), collections.Counter())
        return {"seed": self.seed, "rounds": self.round, "faults": dict(self.counts), "calls": dict(calls),
                "longest call (s)": round(max(longest_s for _, longest_s in answers), 1)}

    def story(self, number):
        """What the test did, and one lane, in order of time."""
        lane = self.lanes[number]
        calls = [] if lane.busy else lane.ask("story")
        lines = [*self.events, *((at, f"    node {node}: {what} -> {result} ({took_s:.3f} s)")
                                 for at, took_s, node, what, result in calls)]
        return "\n".join(f"{datetime.fromtimestamp(at, timezone.utc):%T.%f} {text}" for at, text in sorted(lines))

    def close(self):
        """Leaves the job as `down` can take it."""
        for lane in self.lanes:
            lane.process.kill()
        for node, name in enumerate(self.cluster.names):
            self.cluster.set_link(name, True)
            if leftovers.alive(self.job.pids[node]):
                self.signal(node, signal.SIGCONT)
        for lane in self.lanes:
            lane.process.join(BOUND_S)
            lane.pipe.close()
