"""Rounds in which a job with two copies loses a node with its store, or gives one up that comes back."""

import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

from chaos_lane import DIRECTORIES, FIXTURES, NODES, digest
from chaos_model import Wrong
from chaos_rounds import KEPT_VERSION, Chaos
from harness import leftovers
from harness.host import HERE, wait_until
from harness.second_copy import COPIES, await_protected, is_current, kill

# The methods of Losses, and how often each is chosen.
LOSSES = {"lose_in_a_stage_out": 2, "lose_in_a_rebuild": 3, "lose_in_a_rename": 3, "lose_and_stop": 4, "lose": 6,
          "lose_and_save": 1, "kill_and_save": 2, "stop_and_give_up": 1, "cut_and_give_up": 1}
REBUILD_POINTS = ["opened", "loaded", "noted", "installed", "identified", "finished"]
RENAME_POINTS = ["prepare-recorded", "change-prepared", "decide-recorded", "change-decided", "finish-begun"]


class Losses(Chaos):
    def __init__(self, cluster, start_job, seed, options, backing, timeout_s):
        super().__init__(cluster, start_job, seed, [*options, *COPIES], backing, 10 * timeout_s + 10, timeout_s)
        self.stores = SimpleNamespace(stores=[disk.outside for disk in self.disks], host=HERE)
        self.target = self.job.directory / "saved"

    def tell_lanes(self, losses=0, standing_in=False):
        for lane in self.lanes:
            lane.board.nodes_lost.value = True
            lane.board.losses.value += losses
            lane.board.standing_in.value |= standing_in

    def is_current(self, node):
        """On a busy machine a node may have gone on without a partner that was slow."""
        return is_current(self.stores, node)

    def wipe(self, node):
        if not self.is_current(node):
            self.counts["was unprotected"] += 1
            return
        self.note(f"the store of {node} is gone")
        for folder in self.disks[node].outside.iterdir():
            shutil.rmtree(folder)

    def strike(self, node):
        self.note(f"kill {node}")
        self.tell_lanes(losses=1)
        kill(self.job, node)

    def stop_all(self):
        kill(self.job, *(node for node in range(NODES) if leftovers.alive(self.job.pids[node])))

    def rebuild(self, status=0, crash=None):
        self.note(f"rebuild, to crash at {crash}")
        done = self.job.stagectl("up", *self.job.options, "--log", self.job.logs, "--resume", "--rebuild",
                                 status=status, env=crash and {"STAGEFS_TEST_CRASH": crash})
        if not done.returncode:
            self.job.pids = [row["pid"] for row in self.job.status(None)["nodes"]]

    def mend_loss(self):
        self.rebuild()
        self.tell_lanes(losses=1)

    def save_words(self, node):
        """With a host that is not the node's, and the words that have it save all that lanes do not lock."""
        shutil.rmtree(self.target, ignore_errors=True)
        host = self.cluster.nodes[(node + 1) % NODES]
        return host, [host.programs["stagectl"], "out", "--exclude", "lock*", self.job.mounts[0], self.target]

    def save(self, node):
        """Files that are being written may fail."""
        self.note("out")
        host, words = self.save_words(node)
        host.run(*words, status=None)

    # The faults. Each finds the lanes running, and leaves them so, with every node back.

    def lose(self, node):
        self.strike(node)
        self.wipe(node)
        self.pause(self.random.uniform(0.02, 0.2))
        self.mend_loss()

    def lose_and_stop(self, node):
        self.strike(node)
        self.pause(self.random.uniform(0, 0.1))
        self.stop_all()
        self.wipe(node)
        self.mend_loss()

    def lose_and_save(self, node):
        self.strike(node)
        self.wipe(node)
        self.save(node)
        self.mend_loss()

    def lose_in_a_rebuild(self, node):
        self.strike(node)
        if self.random.random() < 0.7:
            self.stop_all()
        self.wipe(node)
        if not any(self.disks[node].outside.iterdir()):
            self.rebuild(1, f"rebuild-{self.random.choice(REBUILD_POINTS)}")
            self.wipe(node)
        self.mend_loss()

    def lose_in_a_rename(self, node):
        """All daemons are armed, and the first to come to the point is the one."""
        self.stop_lanes()
        self.stop_all()
        self.rebuild(crash=f"{self.random.choice(RENAME_POINTS)}:{self.random.randrange(3, 9)}")
        self.tell_lanes(losses=1)
        self.start_lanes()
        self.watch(lambda: not all(map(leftovers.alive, self.job.pids)))
        dead = [node for node in range(NODES) if not leftovers.alive(self.job.pids[node])]
        self.stop_all()
        self.wipe(dead[0])
        self.mend_loss()

    def lose_in_a_stage_out(self, node):
        self.stop_lanes()
        found = self.settle(closes_all=True)
        await_protected(self.job)
        host, words = self.save_words(node)
        with host.start(*words, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as out:
            wait_until(lambda: self.target.exists() or out.poll() is not None, "the stage-out has begun")
            self.strike(node)
            self.wipe(node)
            said = out.stderr.read()
        if self.is_current(node):
            self.check_saved(found, out.returncode, said)
        self.mend_loss()
        self.start_lanes()

    def check_saved(self, found, status, said):
        """A torn file that a second pass copies again keeps the first copy beside it."""
        wanted = {**found, **{f"{top}/{name}": digest(b"") for top in DIRECTORIES for name in FIXTURES}}
        wanted = {path: content for path, content in wanted.items() if content}
        there = {str(path.relative_to(self.target)): digest(path.read_bytes()) for path in self.target.rglob("*")
                 if path.is_file() and not KEPT_VERSION.search(path.name)}
        if status or there != wanted:
            raise Wrong(f"`out` exited with {status}, and is wrong about {there.items() ^ wanted.items()}: {said}")

    def kill_and_save(self, node):
        """Nothing at all may be lost in this one and the next two."""
        self.note(f"kill {node}")
        self.tell_lanes(standing_in=True)
        kill(self.job, node)
        self.save(node)
        self.pause(self.random.uniform(0.02, 0.2))
        self.rebuild()

    def stop_and_give_up(self, node):
        self.tell_lanes(standing_in=True)
        self.inflict("stop", node)
        self.save(node)
        self.signal(node, signal.SIGCONT)
        self.mark_stopped(node, False)
        self.take_back(node)

    def cut_and_give_up(self, node):
        self.tell_lanes(standing_in=True)
        self.inflict("cut", node)
        self.save(node)
        self.cluster.set_link(self.cluster.names[node], True)
        self.forget_neighbours()
        self.take_back(node)

    def take_back(self, node):
        if not self.is_current(node):
            self.counts["was unprotected"] += 1
            os.kill(self.job.pids[node], signal.SIGKILL)
        wait_until(lambda: not leftovers.alive(self.job.pids[node]), "the daemon that was given up has ended")
        self.rebuild()

    def settle(self, closes_all=False):
        for lane in self.lanes:
            lane.board.standing_in.value = False
        return super().settle(closes_all)

    def play(self, loss=None, node=None):
        loss = loss or self.random.choices(list(LOSSES), LOSSES.values())[0]
        node = self.round % NODES if node is None else node
        self.round += 1
        self.counts[loss] += 1
        self.note(f"round {self.round}: {loss} {node}")
        await_protected(self.job)
        self.start_lanes()
        self.pause(self.random.uniform(0.05, 0.3))
        getattr(self, loss)(node)
        self.pause(0.08)
        self.stop_lanes()
        self.settle()
