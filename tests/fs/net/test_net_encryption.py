"""What crosses the cable between two hosts can be neither read nor changed unnoticed, unless the network is trusted."""

import errno
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from harness import signals
from harness.files import error_of
from harness.host import wait_until

pytestmark = [pytest.mark.root("to make network namespaces"), pytest.mark.medium]

MIB = 1 << 20
NAME, LINE, VALUE = "unpublished-result", b"the answer is forty-two\n", b"a private remark"


class Cable:
    """Puts relay.py between n2 and the switch."""

    def __init__(self, cluster):
        self.log = cluster.directory / "capture"
        cluster.switch.script([
            ["ip", "link", "set", "n2", "nomaster"],
            ["ip", "link", "add", "near", "up", "type", "veth", "peer", "name", "far"],
            ["ip", "link", "set", "far", "master", "bridge0", "up"],
        ])
        self.relay = cluster.switch.start(sys.executable, Path(__file__).with_name("relay.py"), "n2", "near", self.log,
                                          stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.relay.stdout.readline()

    def set(self, name, number):
        print(name, number, file=self.relay.stdin, flush=True)
        assert self.relay.stdout.readline()

    def close(self):
        self.relay.kill()
        self.relay.communicate()


@pytest.fixture
def cluster(make_cluster, cleanup):
    made = make_cluster(2)
    made.cable = Cable(made)
    cleanup.callback(made.cable.close)
    return made


def mounts_of(job):
    return [node.path(job.mounts[0]) for node in job.cluster.nodes]


def secrets_seen(job):
    """Sends a name, an attribute and contents both ways, in small and large messages. Returns those on the cable."""
    here, there = mounts_of(job)
    before = job.cluster.cable.log.stat().st_size
    for writer, reader, lines in ((here, there, 1), (there, here, 100000)):
        (writer / NAME).write_bytes(LINE * lines)
        os.setxattr(writer / NAME, "user.note", VALUE)
        assert os.listdir(reader) == [NAME] and os.getxattr(reader / NAME, "user.note") == VALUE
        assert (reader / NAME).read_bytes() == LINE * lines
        (reader / NAME).unlink()
    capture = job.cluster.cable.log.read_bytes()
    assert len(capture) - before > 100000 * len(LINE)
    return {secret for secret in (NAME.encode(), LINE, VALUE) if secret in capture}


def restart_second_node(job, *options):
    signals.kill(job.pids[1])
    job.stagectl("up", "--resume", *options)
    job.pids = [node["pid"] for node in job.status()["nodes"]]


def encrypted(job):
    return [node["network"]["encrypted"] for node in job.status()["nodes"]]


def test_nothing_can_be_read_on_the_cable(cluster, start_job):
    job = start_job(cluster, "--transport", "tcp")
    assert secrets_seen(job) == set()
    assert encrypted(job) == [True, True] and "Transport: tcp, encrypted\n" in job.stagectl("status").stdout
    # A node that returns has the settings of its job.
    restart_second_node(job, *job.options, "--trust-network")
    assert secrets_seen(job) == set() and encrypted(job) == [True, True]


def test_a_trusted_network_carries_it_all_in_clear(cluster, start_job):
    job = start_job(cluster, "--transport", "tcp", "--trust-network")
    assert secrets_seen(job) == {NAME.encode(), LINE, VALUE}
    assert encrypted(job) == [False, False] and "Transport: tcp, not encrypted\n" in job.stagectl("status").stdout
    assert "--trust-network" in job.down("--keep").stderr
    job.options.remove("--trust-network")
    assert encrypted(job.up("--resume")) == [True, True]


def test_run_passes_the_option_on(cluster):
    stagectl = cluster.login.programs["stagectl"]
    for options, expected in (([], True), (["--trust-network"], False)):
        done = cluster.nodes[0].stagectl("run", "--hosts", "n[1-2]", "--launcher", cluster.launcher, "--mount",
                                         cluster.disk / "bb", *options, "--", stagectl, "status", "--json")
        assert [node["network"]["encrypted"] for node in json.loads(done.stdout)["nodes"]] == [expected] * 2


def cleartext_launcher(cluster, on_input="cat"):
    """Stands for srun, and keeps what it would send between hosts."""
    path, tap = cluster.directory / "srun", cluster.directory / "tap"
    path.write_text(f'#!/bin/bash\necho "$@" >>{tap}; echo Welcome\n'
                    f'exec {cluster.rsh} "$@" < <({on_input} | tee -a {tap}) > >(tee -p -a {tap})\n')
    path.chmod(0o755)
    return f"{path} {{host}}", tap


def test_a_launcher_that_sends_in_clear_is_shown_nothing(make_cluster, start_job, scratch):
    cluster = make_cluster(3)
    cluster.launcher, tap = cleartext_launcher(cluster)
    job = start_job(cluster, "--fan-out", 2, host=cluster.login)
    (mounts_of(job)[1] / NAME).write_bytes(LINE)
    restart_second_node(job, *job.options)
    job.stagectl("out", job.mounts[0] / NAME, scratch / NAME)
    job.down("--keep")
    job.stagectl("rescue", "--hosts", "n[1-3]", "--launcher", cluster.launcher, cluster.disk / "store",
                 scratch / "rescued")
    assert (scratch / NAME).read_bytes() == (scratch / "rescued" / NAME).read_bytes() == LINE
    passed = tap.read_text()
    assert all(word in passed for word in ("--node", "--hub", "--relay"))
    assert not [word for word in (NAME, "secret", "rescued", "{") if word in passed]


def test_a_change_in_a_launchers_pipe_ends_the_start(make_cluster):
    cluster = make_cluster(2)
    launcher, _ = cleartext_launcher(cluster, "sed -u 2p")
    said = cluster.login.stagectl("up", "--hosts", "n[1-2]", "--launcher", launcher, "--mount", cluster.disk / "bb",
                                  status=1).stderr
    assert "changed on its way" in said


def unless_eio(action):
    try:
        return action()
    except OSError as error:
        assert error.errno == errno.EIO
        return None


# In a request's head, its tag, its body and that tag; in the reply's; and far into the data.
PLACES = (0, 20, 35, 50, 60, 110, 150, 400, 3000, 500000, MIB + 5000)


def test_a_changed_byte_is_never_believed(cluster, start_job):
    job = start_job(cluster, "--transport", "tcp", "--layout", "local")
    here, there = mounts_of(job)
    content = random.Random(1).randbytes(2 * MIB)
    # Only the first reading of a file is sure to cross the cable.
    for place in PLACES:
        (here / f"before{place}").write_bytes(content)
        (here / f"read{place}").write_bytes(content)
    (here / "written").write_bytes(bytes(len(content)))

    def write():
        with open(there / "written", "r+b", buffering=0) as file:
            return file.write(content)

    for place in PLACES:
        wait_until(lambda: unless_eio((there / f"before{place}").read_bytes), "the connections are open")
        cluster.cable.set("flip", place)
        assert unless_eio((there / f"read{place}").read_bytes) in (content, None)
        cluster.cable.set("flip", place)
        written = unless_eio(write) or 0
        stored = (here / "written").read_bytes()
        assert stored[:written] == content[:written]
        for at in range(written, len(content), 4096):
            assert stored[at:at + 4096] in (content[at:at + 4096], bytes(4096))
    cluster.cable.set("flip", -1)
    for place in PLACES:
        assert (there / f"read{place}").read_bytes() == content
    assert sum(path.read_text().count("was changed on its way") for path in job.logs.iterdir()) >= len(PLACES)


# In the caller's hello, and in the answerer's proof.
@pytest.mark.parametrize("place", [5, 140])
def test_a_changed_handshake_is_tried_again(place, cluster, start_job):
    job = start_job(cluster, "--transport", "tcp")
    here, there = mounts_of(job)
    (here / "f").write_bytes(LINE)
    with open(there / "f", "rb", buffering=0) as file:
        # The first read opens the connection for bulk data.
        cluster.cable.set("flip", place)
        assert file.read(100) == LINE
    assert "cannot reach" not in job.log_tails()


@pytest.mark.parametrize("call", ["read", "write"])
def test_a_call_ends_when_only_pings_get_through(call, cluster, start_job):
    job = start_job(cluster, "--transport", "tcp", "--layout", "local", "--timeout", "1s")
    here, there = mounts_of(job)
    content = LINE * 1000
    (here / "f").write_bytes(content)
    with open(there / "f", "r+b", buffering=0) as file:
        cluster.cable.set("most", 1000)
        assert (error_of(file.read, len(content)) if call == "read" else error_of(file.write, content)) == "EIO"
        cluster.cable.set("most", MIB)
        assert os.pread(file.fileno(), len(content), 0) == content
    assert "carries nothing" in job.log_tails()
