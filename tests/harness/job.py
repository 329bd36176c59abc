"""A real job, started and stopped with stagectl, and the checks that it left nothing behind."""

import json
import os

from harness import leftovers
from harness.host import HERE, wait_until

TRANSPORT = os.environ.get("STAGEFS_TEST_TRANSPORT", "tcp")
# libfabric's TCP provider, even on a machine that has a real fabric.
os.environ["FI_PROVIDER"] = "tcp"


class Job:
    """`nodes` daemons on one host. mounts[i] is node i's mount point and stores[i] its --store."""

    def __init__(self, directory, nodes, options=(), host=HERE):
        self.host = host
        self.directory = host.mkdir(directory)
        self.mounts = [directory / f"m{node}" for node in range(nodes)]
        self.stores = [host.mkdir(directory / f"s{node}") for node in range(nodes)]
        self.logs = host.mkdir(directory / "log")
        self.options = ["--nodes", nodes, "--mount", directory / "m{node}", "--store", directory / "s{node}", *options]
        self.pids = []

    def stagectl(self, *words, **options):
        return self.host.stagectl(*words, **options)

    def up(self, *options):
        self.stagectl("up", "--transport", TRANSPORT, *self.options, "--log", self.logs, *options)
        self.pids = [node["pid"] for node in self.status(None)["nodes"]]
        return self

    def status(self, status=0):
        return json.loads(self.stagectl("status", self.mounts[0], "--json", status=status).stdout)

    def used_bytes(self):
        """By node."""
        return [node["used_bytes"] for node in self.status()["nodes"]]

    def where(self, path):
        """{node: bytes} for the nodes that hold some of a file."""
        [answer] = json.loads(self.stagectl("where", path, "--json").stdout)
        return {share["node"]: share["bytes"] for share in answer["nodes"] if share["bytes"]}

    def running(self):
        return any(map(leftovers.alive, self.pids))

    def down(self, *options, status=0):
        """Stops the job, and checks that its daemons and mounts are gone."""
        done = self.stagectl("down", self.mounts[0], *options, status=status)
        wait_until(lambda: not self.running(), "the daemons have ended")
        assert not self.mounted()
        return done

    def mounted(self):
        holder = getattr(self.host, "holder", None)
        return list(leftovers.mounts(self.directory, holder.pid if holder else "self"))

    def log_tails(self):
        return "".join(f"--- {path.name}\n{path.read_text(errors='replace')[-3000:]}"
                       for path in sorted(self.logs.rglob("*")) if path.is_file())

    def destroy(self):
        """For a job that may be broken. `down` comes last, to clear the job's record and what dead nodes stored."""
        leftovers.destroy(list(filter(leftovers.alive, self.pids)), self.directory)
        self.stagectl("down", self.mounts[0], "--force", "--discard", status=None)

    def close(self):
        """Stops the job unless the test has, and leaves nothing of it whatever happens."""
        try:
            if self.running() and self.mounted():
                self.down("--discard")
                assert not [path for store in self.stores for path in store.iterdir()], "down left files in a store"
        finally:
            self.destroy()
            reports = leftovers.sanitizer_reports(self.logs)
            assert not reports, "\n".join(reports)


class ClusterJob(Job):
    """One daemon on each node of a Cluster, all with the same mount point. stagectl runs on the first node."""

    def __init__(self, directory, cluster, options=(), host=None):
        super().__init__(directory, 0, host=host or cluster.nodes[0])
        self.cluster = cluster
        self.mounts = [cluster.disk / "bb"] * len(cluster.nodes)
        for node in cluster.nodes:
            node.mkdir(cluster.disk / "store")
        self.stores = [disk / "store" for disk in cluster.disks]
        self.options = ["--hosts", f"n[1-{len(cluster.nodes)}]", "--launcher", cluster.launcher,
                        "--mount", self.mounts[0], "--store", cluster.disk / "store", *options]

    def mounted(self):
        return [point for node in self.cluster.nodes for point in leftovers.mounts(self.cluster.disk, node.holder.pid)]
