"""One virtual machine serves all these tests. Each runs on NFS 3 and 4.2, as shell scripts of a plain user."""

import itertools
import json
import shlex
from functools import partial
from pathlib import Path

import pytest

from harness import guest as machine

NUMBERS = itertools.count()
UP = "stagectl up --hosts n1,n2 --launcher 'on {host}' --mount $BB --store $STORE --log $LOCAL/log"
# An emulated processor on a busy machine can stand still for long.
PATIENCE = "--timeout 60s --start-timeout 120s"
FUNCTIONS = """
spread() { # spread SAMPLE FILE: writes the first 16 MiB on n1, and the rest on n2
    on n1 dd if=$SAMPLES/$1 of="$2" bs=1M count=16 status=none
    on n2 dd if=$SAMPLES/$1 of="$2" bs=1M skip=16 seek=16 conv=notrunc status=none
}
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def guest(pytestconfig):
    if lack := machine.missing():
        pytest.skip(lack)
    (pytestconfig.run_root / "guest").mkdir()
    guest = machine.Guest(pytestconfig.run_root / "guest")
    try:
        guest.wait()
        guest.sh("server", """
            mkdir -m 1777 /disk/cases /disk/samples
            for n in 1 2 3; do
                head -c 17M /dev/urandom >/disk/samples/large$n
                head -c 3M /dev/urandom >/disk/samples/medium$n
                head -c 3000 /dev/urandom >/disk/samples/small$n
            done""", root=True)
        yield guest
    finally:
        guest.close()


class Site:
    """n1(SCRIPT), n2(SCRIPT) and server(SCRIPT) run a script there, as Guest.sh does. It has these variables:

    NFS       an empty directory: over NFS on n1 and n2, and on the disk itself on the server
    BB        the mount point, and STORE the --store, of the job that up() starts; n1 is node 0
    LOCAL     a directory that all three share without NFS
    SAMPLES   holds small1 (3,000 bytes), medium1 (3 MiB) and large1 (17 MiB), and others with 2 and 3
    """

    def __init__(self, guest, version):
        number = next(NUMBERS)
        self.guest, self.version = guest, version
        self.variables = {"NFS": f"/nfs/{version}/{number}", "BB": f"/tmp/bb{number}", "STORE": f"/nvme/{number}",
                          "LOCAL": f"/disk/cases/{number}", "SAMPLES": "/disk/samples"}
        self.n1, self.n2, self.server = (partial(self.sh, host) for host in ("n1", "n2", "server"))
        self.n1("mkdir $NFS $STORE $LOCAL $LOCAL/log; on n2 mkdir $STORE")

    def sh(self, host, script, **options):
        return self.guest.sh(host, script, prelude=FUNCTIONS, **self.variables, **options)

    def up(self, options=""):
        self.n1(f"{UP} {PATIENCE} {options}")

    def run(self, options, script, **more):
        """`stagectl run`, with a script as its command."""
        return self.n1(f"{UP.replace(' up ', ' run ')} {PATIENCE} {options} -- sh -ec {shlex.quote(script)}", **more)

    def status(self):
        return json.loads(self.n1("stagectl status $BB --json", status=None).stdout)

    def kill_daemons(self):
        pids = " ".join(str(node["pid"]) for node in self.status()["nodes"])
        self.n1(f"kill -9 {pids}; for pid in {pids}; do while [ -e /proc/$pid/fd/0 ]; do sleep 0.1; done; done")

    def names(self):
        """What the server has below NFS, but for directories. NFS keeps a removed file as .nfs* while it is open."""
        return sorted(self.server("cd $NFS; find . ! -type d ! -name '.nfs*' -printf '%P\\n'").stdout.splitlines())

    def assert_holds(self, files):
        """The server has just these {name: sample}."""
        assert self.names() == sorted(files)
        self.server("\n".join(f"cmp $NFS/{name} $SAMPLES/{sample}" for name, sample in files.items()))

    def assert_keeps(self, *samples):
        """The server has each of these in NFS, under whatever name."""
        for sample in samples:
            self.server(f"for file in $NFS/*; do cmp -s $file $SAMPLES/{sample} && exit; done; ls -l $NFS; exit 1")

    def close(self):
        self.n1("""
            stagectl down $BB --force --discard 2>&1 || :
            tail -n 30 $LOCAL/log/* 2>&1 || :
            on --root server rm -rf $LOCAL /disk/n1$STORE /disk/n2$STORE $NFS""")


@pytest.fixture(params=["3", "4.2"], ids="v{}".format)
def nfs(request, guest):
    site = Site(guest, request.param)
    yield site
    site.close()
