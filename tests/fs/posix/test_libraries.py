"""Real libraries and tools, with ranks on different nodes, leave the same bytes as on the raw disk."""

import os
import sqlite3
import sys
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from harness import mpi
from harness.files import CHUNK, assert_same, noise, opened, snapshot, together
from harness.host import HERE, run

PROGRAMS = Path(__file__).with_name("programs")

# An MPI, and the settings that choose its MPI-IO. These make it act as between hosts: locks, and no shared memory.
STACKS = {
    "mpich": (mpi.MPICH, {}),
    "ompio": (mpi.OPENMPI, {"OMPI_MCA_io": "ompio", "OMPI_MCA_sharedfp": "lockedfile",
                            "OMPI_MCA_fs_ufs_lock_algorithm": "3", "OMPI_MCA_io_ompio_num_aggregators": "3"}),
    "openmpi-romio": (mpi.OPENMPI, {"OMPI_MCA_io": "^ompio"}),
}
# ROMIO would pick one aggregator for what it takes to be one host.
ROMIO_HINTS = "cb_config_list *:*\ncb_nodes 3\ncb_buffer_size 524288\n"


class Lab:
    """Builds each program, and runs each case on the raw disk, once for all kinds of job."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "hints").write_text(ROMIO_HINTS)
        self.references = {}

    @cache
    def build(self, flavour, source, packages):
        program = self.directory / f"{Path(source).stem}-{flavour.name}"
        flags = run("pkg-config", "--cflags", "--libs", *packages).stdout.split() if packages else []
        if "netcdf-mpi" in packages:  # its flags miss its own headers
            flags.append(f"-I{run('pkg-config', '--variable=prefix', 'netcdf-mpi').stdout.strip()}/include")
        run(flavour.tool("mpicc"), "-O1", "-Wall", "-o", program, PROGRAMS / source, PROGRAMS / "ranks.c", *flags)
        return program

    def compare(self, key, dirs, action, ignore=()):
        """Does action(three directories) on the job and on the disk, and compares the files that it leaves."""
        if key not in self.references:
            disk = self.directory / f"disk{len(os.listdir(self.directory))}"
            disk.mkdir()
            action([disk] * 3)
            self.references[key] = disk
        action(dirs)
        disk = self.references[key]
        names = sorted(os.listdir(disk))
        assert names and sorted(os.listdir(dirs[1])) == names
        for number, name in enumerate(names):
            if name not in ignore:
                assert_same((dirs[number % 3] / name).read_bytes(), (disk / name).read_bytes(), name)
        return disk

    def compare_ranks(self, stack, dirs, *words, **options):
        flavour, settings = STACKS[stack]
        environment = {**settings, "ROMIO_HINTS": self.directory / "hints"}
        return self.compare((stack, *words), dirs, lambda where: flavour.run(where, *words, env=environment), **options)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


@pytest.mark.parametrize("stack", ["mpich", "ompio"])
def test_mpi_io(lab, dirs, stack):
    lab.compare_ranks(stack, dirs, lab.build(STACKS[stack][0], "mpiio_cases.c", ()))


@pytest.mark.medium
@pytest.mark.parametrize("stack", ["mpich", "ompio"])
def test_parallel_hdf5(lab, dirs, stack):
    flavour = STACKS[stack][0]
    lab.compare_ranks(stack, dirs, lab.build(flavour, "hdf5_cases.c", (f"hdf5-{flavour.name}",)))


# Debian builds both libraries for Open MPI only, which also carries MPICH's ROMIO.
@pytest.mark.slow
@pytest.mark.parametrize("stack", ["ompio", "openmpi-romio"])
def test_netcdf4_and_pnetcdf(lab, dirs, stack):
    lab.compare_ranks(stack, dirs, lab.build(mpi.OPENMPI, "netcdf_cases.c", ("netcdf-mpi", "pnetcdf")))


@pytest.mark.slow
def test_h5py(lab, dirs):
    lab.compare_ranks("ompio", dirs, sys.executable, PROGRAMS / "h5py_cases.py")


@pytest.mark.slow
def test_athena_outputs(lab, dirs, bench_mpi):
    stagebench = HERE.programs["stagebench"]
    stack = "mpich" if bench_mpi is mpi.MPICH else "ompio"
    athdf = "Blast.out2.00000.athdf"
    disk = lab.compare_ranks(stack, dirs, stagebench, "athena", "--dir", ".", "--preset", "blast", "--formats",
                             "athdf,rst,hst", "--nodes", 3, "--shift", "--keep", ignore=[athdf])
    run("h5diff", dirs[2] / athdf, disk / athdf)  # its bytes include the time of writing


@pytest.mark.medium
def test_fortran_stream_and_sequential_files(lab, dirs):
    program = lab.directory / "records"
    if not program.exists():
        run("gfortran", "-o", program, PROGRAMS / "records.f90")
    lab.compare("fortran", dirs, lambda where: [run(program, step + 1, cwd=where[step]) for step in range(3)])


TRANSFERS = """
import sqlite3, sys
database = sqlite3.connect("bank.db", timeout=100, isolation_level=None)
database.execute("PRAGMA journal_mode = " + sys.argv[2])
for _ in range(15):
    database.execute("BEGIN IMMEDIATE")
    [(count,)] = database.execute("SELECT count(*) FROM ledger")
    database.execute("INSERT INTO ledger VALUES (?, ?, zeroblob(3000))", (count, sys.argv[1]))
    database.execute("COMMIT")
"""


@pytest.mark.concurrent
@pytest.mark.parametrize("journal", ["DELETE", "TRUNCATE"])
def test_sqlite_with_writers_on_two_nodes(dirs, journal):
    with closing(sqlite3.connect(dirs[0] / "bank.db")) as database:
        database.execute("CREATE TABLE ledger (number INTEGER PRIMARY KEY, node INTEGER, padding)")
        together(lambda node, here: run(sys.executable, "-c", TRANSFERS, node, journal, cwd=here), dirs[1:])
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT node, count(*) FROM ledger GROUP BY node").fetchall() == [(0, 15), (1, 15)]
        assert database.execute("SELECT max(number) FROM ledger").fetchall() == [(29,)]


@pytest.fixture
def tree(scratch):
    top = scratch / "tree"
    (top / "deep/er/empty").mkdir(parents=True)
    for number, size in enumerate([0, 1, 5000, CHUNK + 3] + [100] * 20):
        path = top / ["", "deep", "deep/er"][number % 3] / f"file {number}"
        path.write_bytes(noise(size, number))
        path.chmod([0o644, 0o400, 0o755][number % 3])
        os.utime(path, ns=(10**18, 10**18 + number))
    with opened(top / "sparse") as fd:
        os.pwrite(fd, b"end", 5 * CHUNK)
    os.link(top / "file 3", top / "deep/hard link")
    os.symlink("../file 3", top / "deep/link")
    os.symlink("/nowhere", top / "dangling")
    os.mkfifo(top / "fifo")
    os.setxattr(top / "file 0", "user.origin", b"test")
    return top


def test_tar_unpacks_on_one_node_and_packs_on_another(dirs, tree, scratch):
    options = ["--format=posix", "--sparse", "--xattrs"]
    run("tar", *options, "-cf", dirs[0] / "in.tar", "-C", scratch, "tree")
    run("tar", *options, "-xpf", "in.tar", cwd=dirs[1])
    assert snapshot(dirs[2] / "tree", times=True) == snapshot(tree, times=True)
    run("tar", *options, "-cf", "out.tar", "tree", cwd=dirs[2])
    (scratch / "back").mkdir()
    run("tar", *options, "-xpf", dirs[0] / "out.tar", "-C", scratch / "back")
    assert snapshot(scratch / "back/tree", times=True) == snapshot(tree, times=True)
    assert os.getxattr(scratch / "back/tree/file 0", "user.origin") == b"test"


def test_rsync_copies_everything_once_and_then_only_the_change(dirs, tree):
    def rsync(directory):
        changes = run("rsync", "-aHX", "--delete", "--out-format=%n", f"{tree}/", directory / "copy").stdout
        return [name for name in changes.splitlines() if not name.endswith("/")]

    rsync(dirs[1])
    assert snapshot(dirs[2] / "copy", times=True) == snapshot(tree, times=True)
    assert rsync(dirs[2]) == []
    (tree / "file 6").write_text("changed")
    (tree / "dangling").unlink()
    assert rsync(dirs[0]) == ["deleting dangling", "file 6"]
    assert snapshot(dirs[1] / "copy", times=True) == snapshot(tree, times=True)
