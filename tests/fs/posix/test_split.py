"""A directory whose entries are spread over all nodes behaves like any other, and leaves its home in peace."""

import os
import stat

import pytest

from harness import trees
from harness.faults import SHORT
from harness.files import error_of, meanwhile, opened, together
from harness.host import HERE, wait_until
from harness.report import report_of
from harness.splits import count_splits, is_split, make_split

NAMES = [f"f{number}" for number in range(60)]


@pytest.fixture
def splitting(start_job, monkeypatch):
    """splitting(N, *options): a job of three nodes that splits each directory at its Nth change."""
    def start(changes, *options):
        monkeypatch.setenv("STAGEFS_TEST_SPLIT", str(changes))
        return start_job(3, *options)

    return start


def served(job):
    return [node["network"]["calls_served"] for node in job.status()["nodes"]]


def count_stats(job, node):
    return report_of(job)["nodes"][node]["io"]["metadata"]["stat"]["calls"]


def create(path):
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))


@pytest.mark.medium
def test_only_a_directory_that_many_nodes_fill_splits(start_job):
    job = start_job(8)
    few, many = job.mounts[1] / "few", job.mounts[0]
    few.mkdir()
    together(lambda node, mount: [create(mount / f"few/{node}{name}") for name in NAMES], job.mounts[:4])
    made = {"few"}

    def fill():
        names = [f"{len(made)}.{number}" for number in range(8 * 20)]
        together(lambda node, mount: [create(mount / name) for name in names[node::8]], job.mounts)
        made.update(names)
        return is_split(job, many)

    wait_until(fill, "the root is split", 60)
    assert not is_split(job, few)
    assert all(sorted(os.listdir(mount)) == sorted(made) for mount in job.mounts)


@pytest.mark.medium
@pytest.mark.parametrize("kind", ["plain", "default ACL"])
def test_work_in_it_goes_past_its_home(splitting, home, kind):
    """Home holds a third of the names, and so serves a third of the calls about them."""
    job = splitting(5, *(["--backing", home, "--exclude", "d"] if kind == "default ACL" else []))
    make_split(job, job.mounts[1] / "d")
    if kind == "default ACL":
        HERE.run("setfacl", "-d", "-m", "u:4242:r", job.mounts[1] / "d")
    shared, count = job.mounts[2] / "d", 600

    def cost_at_home(work):
        before = served(job)[1]
        for number in range(count):
            work(shared / str(number))
        return (served(job)[1] - before) / count

    # Were home asked for the directory's attributes or ACL, each would cost it a whole call more.
    assert cost_at_home(lambda path: (error_of(os.lstat, path), create(path))) < 3 / 3 + 0.7
    assert cost_at_home(lambda path: (os.stat(path), os.unlink(path))) < 2 / 3 + 0.7
    assert cost_at_home(os.mkdir) < 2 / 3 + 0.7


def test_its_times_and_links_are_exact_on_every_node(splitting):
    job = splitting(1)
    dirs = [mount / "d" for mount in job.mounts]
    make_split(job, dirs[0])
    (dirs[0] / "self").symlink_to(".")
    (job.mounts[0] / "link").symlink_to("d")
    seen, links = set(), 2
    for number, name in enumerate(NAMES):
        here, is_directory = dirs[number % 3], number % 2
        (os.mkdir if is_directory else create)(here / name)
        links += is_directory
        way = ["d", "d/", "d/.", "d/self", "d/self/", "link", "d/../d"][number % 7]
        found = {(info.st_mtime_ns, info.st_ctime_ns, info.st_nlink)
                 for info in (os.stat(f"{mount}/{way}") for mount in [here.parent, *job.mounts])}
        assert len(found) == 1 and found.isdisjoint(seen), way
        seen |= found
        assert found.pop()[::2] == (os.stat(here / name).st_ctime_ns, links)
    for name in NAMES[1:20:2]:
        (dirs[1] / name).rmdir()
        os.utime(dirs[2], ns=(1, 2))
        links -= 1
        assert [(path.stat().st_mtime_ns, path.stat().st_nlink) for path in dirs] == [(2, links)] * 3
    dirs[1].chmod(0o2755)
    (dirs[2] / "heir").mkdir()
    assert (dirs[0] / "heir").stat().st_mode & stat.S_ISGID and dirs[0].stat().st_mtime_ns > 2


@pytest.mark.medium
def test_what_was_cached_before_the_split_or_after_it_is_recalled(splitting, scratch):
    job = splitting(20, "--timeout", "1m")
    twin = scratch / "twin"
    for top in (twin, job.mounts[0] / "before", job.mounts[0] / "after"):
        trees.plant(top)
    for name in trees.CHANGES:
        make_split(job, job.mounts[0] / "after" / name / "d")
        os.utime(job.mounts[0] / "after" / name / "d", ns=(1, 1))
    trees.change(twin)
    for when in ("before", "after"):
        trees.warm(job.mounts[1] / when)
        for name in trees.CHANGES:
            if when == "before":
                make_split(job, job.mounts[0] / when / name / "d")
            trees.change(job.mounts[2] / when, names=[name])
            assert trees.look(job.mounts[1] / when, [name]) == trees.look(twin, [name])


@pytest.mark.slow
@pytest.mark.parametrize("by_relays", [False, True])
def test_kernels_cache_its_attributes_again_once_it_is_quiet(request, splitting, by_relays):
    if by_relays:
        request.getfixturevalue("relays")
    job = splitting(1, *SHORT)
    make_split(job, job.mounts[0] / "d")
    for name in NAMES:
        create(job.mounts[2] / "d" / name)

    def is_cached():
        before = count_stats(job, 2)
        for _ in range(50):
            os.stat(job.mounts[2] / "d" / NAMES[0])
        return count_stats(job, 2) - before < 25

    wait_until(is_cached, "a path through it needs no request")


@pytest.mark.medium
def test_fsync_flushes_the_shards_that_hold_its_names(splitting):
    """A node has a journal from its first flush on."""
    job = splitting(1)

    def flush(path):
        with opened(path, os.O_RDONLY) as fd:
            os.fsync(fd)
        return [bool(list(store.glob("*/journal"))) for store in job.stores]

    make_split(job, job.mounts[0] / "files")
    for name in NAMES:
        create(job.mounts[0] / "files" / name)
    assert [flush(job.mounts[0] / "files" / name) for name in NAMES][-1] == [True] * 3
    job = splitting(1)
    make_split(job, job.mounts[0] / "d")
    assert flush(job.mounts[0] / "d") == [True] * 3


def test_a_listing_goes_on_across_the_split(splitting):
    names = {f"{number:0200}" for number in range(400)}
    job = splitting(len(names) + 1)
    (job.mounts[0] / "d").mkdir()
    for name in names:
        create(job.mounts[0] / "d" / name)
    with os.scandir(job.mounts[1] / "d") as listing:
        listed = [next(listing).name]
        assert not count_splits(job)
        make_split(job, job.mounts[2] / "d")
        listed += [entry.name for entry in listing]
    assert sorted(listed) == sorted(names)


@pytest.mark.concurrent
def test_no_change_is_lost_while_it_splits(splitting):
    job = splitting(20)
    for turn in range(4):
        (job.mounts[turn % 3] / str(turn)).mkdir()

        def work(node, directory):
            for name in NAMES[:20]:
                create(directory / f"{node}{name}.new")
                os.rename(directory / f"{node}{name}.new", directory / f"{node}{name}")

        together(work, [mount / str(turn) for mount in job.mounts * 2])
        make_split(job, job.mounts[0] / str(turn))
        wanted = sorted(f"{node}{name}" for node in range(6) for name in NAMES[:20])
        assert all(sorted(os.listdir(mount / str(turn))) == wanted for mount in job.mounts)


@pytest.mark.concurrent
@pytest.mark.parametrize("how", ["rmdir", "rename"])
def test_it_is_removed_only_while_it_is_empty(splitting, how):
    job = splitting(1)

    def remove(path):
        if how == "rmdir":
            return error_of(os.rmdir, path)
        path.with_name("other").mkdir(exist_ok=True)
        return error_of(os.rename, path.with_name("other"), path)

    for turn, name in enumerate(NAMES[:9]):
        make_split(job, job.mounts[turn % 3] / name)
        create(job.mounts[0] / name / name)
        assert remove(job.mounts[1] / name) == "ENOTEMPTY"
        os.unlink(job.mounts[2] / name / name)
        with opened(job.mounts[2] / name, os.O_RDONLY) as fd, meanwhile(lambda: os.fstat(fd)):
            racers = [lambda: remove(job.mounts[1] / name), lambda: error_of(os.mkdir, name, dir_fd=fd)]
            errors = together(lambda _, racer: racer(), racers)
            assert errors in ([None, "ENOENT"], ["ENOTEMPTY", None])
            if errors[0]:
                os.rmdir(job.mounts[0] / name / name)
                assert not remove(job.mounts[1] / name)
            assert {error_of(os.mkdir, other, dir_fd=fd) for other in NAMES[:12]} == {"ENOENT"}


def test_its_times_are_exact_from_a_subdirectory_that_has_been_renamed(splitting):
    """/proc then shows a path for the descriptor that leads nowhere."""
    job = splitting(1)
    dirs = [mount / "d" for mount in job.mounts]
    make_split(job, dirs[0])
    (dirs[0] / NAMES[0]).mkdir()
    with opened(dirs[1] / NAMES[0], os.O_RDONLY) as fd:
        for old, new in zip(NAMES, NAMES[1:6]):
            os.rename(dirs[2] / old, dirs[2] / new)
            assert os.stat("..", dir_fd=fd).st_mtime_ns == dirs[0].stat().st_mtime_ns
