"""stagectl exec: its words, its environment, where it finds the library, and both orders with mpiexec."""

import json
import os
import shutil

import pytest
from harness.preload import LIBRARY

from harness import mpi
from harness.host import HERE, run, stagectl

STAGECTL = HERE.programs["stagectl"]
# Prints the host's name if the library is in the process.
PROBE = ["sh", "-c", "grep -q libstagefs-preload /proc/$$/maps && hostname"]


def test_the_command_gets_its_words_and_gives_its_status():
    words = ["--print", "-h", "", "a b", "--"]
    for start in [], ["--"]:
        done = stagectl("exec", *start, "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", *words, status=7)
        assert (done.stdout, done.stderr) == ("|".join(words) + "|", "")


@pytest.mark.parametrize("words, status, message", [
    ([], 2, "needs a command"), (["--wrong", "true"], 2, "not an option"), (["--print", "a", "b"], 2, "one mount"),
    (["/no/such"], 127, "cannot run '/no/such'"), (["/etc/passwd"], 126, "Permission denied"),
    (["--print", "/usr"], 1, "/usr")])
def test_refusals(words, status, message):
    done = stagectl("exec", *words, status=status)
    assert message in done.stderr and not done.stdout


def test_the_library_is_added_once_and_last():
    done = stagectl("exec", STAGECTL, "exec", "printenv", "LD_PRELOAD",
                    env={"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": "verify_asan_link_order=0"})
    assert done.stdout == f"libm.so.6:{LIBRARY}\n"


def test_the_library_exports_only_what_libc_has():
    def exported(path):
        lines = run("nm", "-D", "--defined-only", path).stdout.splitlines()
        return {line.split()[-1].partition("@")[0] for line in lines if "stagefs_hidden" not in line}  # not visible

    needed = [line.split()[2] for line in run("ldd", LIBRARY).stdout.splitlines() if "=>" in line]
    assert [os.path.basename(path) for path in needed] == ["libc.so.6"]
    assert {"read", "pwrite64"} < exported(LIBRARY) < exported(needed[0])


@pytest.mark.parametrize("prefix, message", [("moved", None), ("a b", "no space")])
def test_a_moved_installation(scratch, prefix, message):
    options = run("meson", "introspect", "--buildoptions", STAGECTL.parents[1]).stdout
    libdir = scratch / prefix / next(option["value"] for option in json.loads(options) if option["name"] == "libdir")
    for directory, source in (scratch / prefix / "bin", STAGECTL), (libdir, LIBRARY):
        directory.mkdir(parents=True)
        shutil.copy(source, directory)
    (scratch / "link").symlink_to(scratch / prefix / "bin/stagectl")
    done = run(scratch / "link", "exec", "printenv", "LD_PRELOAD", status=1 if message else 0, env={"LD_PRELOAD": ""})
    assert message in done.stderr if message else done.stdout == f"{libdir / LIBRARY.name}\n"


def test_print_names_the_library_the_mounts_and_the_stores(job):
    printed = stagectl("exec", "--print", job.mounts[0]).stdout
    library, binds = run("sh", "-c", printed + 'echo "$STAGEFS_PRELOAD"; echo "$STAGEFS_BIND"').stdout.splitlines()
    assert library == str(LIBRARY)
    assert sorted(binds.split(",")) == sorted(map(str, [LIBRARY, *job.mounts, *job.stores]))


@pytest.mark.root("to hide the store in a mount namespace")
def test_a_container_that_lacks_the_store_uses_the_mount(job, dirs):
    script = 'mount -t tmpfs none "$1" && "$2" exec dd if=/dev/zero of=f bs=1M count=3 && ls -A "$1"'
    assert not run("unshare", "-m", "sh", "-c", script, "sh", job.stores[0], STAGECTL, cwd=dirs[0]).stdout
    assert (dirs[1] / "f").read_bytes() == bytes(3 << 20)


@pytest.mark.slow
@pytest.mark.parametrize("flavour", [mpi.MPICH, mpi.OPENMPI], ids=lambda flavour: flavour.name)
def test_both_orders_with_mpiexec_reach_every_host(make_cluster, flavour):
    cluster = make_cluster(2)
    words = flavour.mpiexec_on(cluster)
    start = words.index(flavour.tool("mpiexec"))
    settings, mpiexec, inside = words[:start], words[start:], [STAGECTL, "exec"]
    for line in ([*inside, *mpiexec, "-n", 1, *PROBE, ":", "-n", 1, *PROBE], [*mpiexec, "-n", 2, *inside, *PROBE]):
        assert sorted(cluster.nodes[0].run(*settings, *line).stdout.split()) == ["n1", "n2"]
