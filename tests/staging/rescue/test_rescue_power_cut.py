"""Power cuts. The image of a store gets each page of its files from before or after what was never flushed."""

import os
import random
import re
import shutil
import signal

import pytest

from harness import crowd, leftovers
from harness.files import CHUNK, KIB, MIB, assert_same, noise, opened
from harness.host import wait_until
from harness.rescue import data_file, folder, rescue
from harness.splits import make_split

PAGE = 4 * KIB
SEEDS = range(int(os.environ.get("STAGEFS_TEST_SEEDS", 2)))


def save(path, content, offset=0):
    with opened(path) as fd:
        os.pwrite(fd, content, offset)
        os.fsync(fd)


def sync_directory(path):
    with opened(path, os.O_RDONLY) as fd:
        os.fsync(fd)


def settle(job):
    for mount in job.mounts:
        os.statvfs(mount)


def copy_stores(job, place):
    """The daemons stand still meanwhile."""
    settle(job)
    for pid in job.pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        for pid in job.pids:
            wait_until(lambda: "State:\tT" in leftovers.proc_file(pid, "status"), "the daemon has stopped")
        return [shutil.copytree(store, place / store.name) for store in job.stores]
    finally:
        for pid in job.pids:
            os.kill(pid, signal.SIGCONT)


def mix(old, new, chooser):
    """A page that has not been written holds what it did, or zeros. The length is either's."""
    before, after = old.read_bytes() if old.exists() else b"", new.read_bytes()
    pages = [chooser.choice([before, after])[at:at + PAGE].ljust(PAGE, b"\0") for at in range(0, len(after), PAGE)]
    new.write_bytes(b"".join(pages)[:chooser.choice([len(before), len(after)])])


def boot_again(stores):
    for identity in (folder(store) / "identity" for store in stores):
        identity.write_text(re.sub("boot .*", f"boot {'1' * 36}", identity.read_text()))
    return stores


def cut_power(flushed, later, place, seed):
    chooser = random.Random(seed)
    stores = [shutil.copytree(store, place / store.name) for store in later]
    for old, new in zip(flushed, stores):
        for path in folder(new).iterdir():
            if path.name in ("meta.db", "journal"):
                mix(folder(old) / path.name, path, chooser)
    return boot_again(stores)


def with_records_of(stores, others, nodes):
    for node in nodes:
        for path in folder(others[node]).glob("[mj]*"):
            shutil.copy(path, folder(stores[node]))
    return boot_again(stores)


def lose_databases(job, place):
    stores = boot_again(copy_stores(job, place))
    for store in stores:
        (folder(store) / "meta.db").write_bytes(b"")
    return stores


def churn(job, count):
    """Uses every node's free pages many times over."""
    for node, mount in enumerate(job.mounts):
        (mount / f"churn{node}").mkdir()
        for number in range(count):
            (mount / f"churn{node}/{number:0100}").touch()
            if number % 3:
                (mount / f"churn{node}/{number - 1:0100}").rename(mount / f"churn{node}/{number}")


def has_all(stores, out, wanted):
    rescue(*stores, out, status=1)
    for name, content in wanted.items():
        assert_same((out / name).read_bytes(), content, name)


@pytest.mark.medium
@pytest.mark.parametrize("resumed", [False, True])
def test_what_was_flushed_outlasts_any_mix_of_pages(start_job, scratch, resumed):
    job = start_job(4, "--no-passthrough")
    wanted = {f"a/b/f{number}": noise(number * 100, number) for number in range(20)}
    (job.mounts[1] / "a").mkdir()
    (job.mounts[2] / "a/b").mkdir()
    for name, content in wanted.items():
        save(job.mounts[3] / name, content)
    wanted["a/shared"] = noise(2 * CHUNK + 5)
    for node in (2, 0, 1):
        save(job.mounts[node] / "a/shared", wanted["a/shared"][node * CHUNK:][:CHUNK], node * CHUNK)
    if resumed:
        job.down("--keep")
        job.up("--resume")
    flushed = copy_stores(job, scratch / "flushed")
    churn(job, 60)
    later = copy_stores(job, scratch / "later")
    for seed in range(3 * len(SEEDS)):
        has_all(cut_power(flushed, later, scratch / f"cut{seed}", seed), scratch / f"out{seed}", wanted)


def test_fsync_flushes_every_node_on_the_path_and_no_other(start_job, scratch):
    job = start_job(5, "--no-passthrough")
    (job.mounts[1] / "a").mkdir()
    (job.mounts[2] / "a/b").mkdir()
    (job.mounts[4] / "aside").mkdir()
    save(job.mounts[3] / "a/b/f", b"deep")
    assert [(folder(store) / "journal").exists() for store in job.stores] == [True] * 4 + [False]
    os.link(job.mounts[3] / "a/b/f", job.mounts[3] / "aside/first")
    os.link(job.mounts[3] / "a/b/f", job.mounts[3] / "latest")
    save(job.mounts[3] / "a/b/f", b"deep")
    wanted = dict.fromkeys(["a/b/f", "aside/first", "latest"], b"deep")
    has_all(lose_databases(job, scratch / "cut"), scratch / "out", wanted)


def test_fsync_of_a_directory_flushes_what_other_nodes_made_in_it(start_job, scratch):
    job = start_job(3, "--no-passthrough")
    (job.mounts[1] / "latest").symlink_to("step9")
    (job.mounts[2] / "DONE").touch()
    sync_directory(job.mounts[0])
    has_all(lose_databases(job, scratch / "cut"), scratch / "out", {"DONE": b""})
    assert os.readlink(scratch / "out/latest") == "step9"


@pytest.mark.parametrize("behind", [(1,), (2,), (3,), (1, 3), (2, 3)])
def test_half_of_a_later_rename_leaves_a_name(start_job, scratch, behind):
    """Nodes 1 and 2 have the old and the new directory, and node 3 what moves."""
    job = start_job(4, "--no-passthrough")
    (job.mounts[1] / "from").mkdir()
    (job.mounts[2] / "to").mkdir()
    (job.mounts[3] / "from/d").mkdir()
    for name in ("from/f", "from/d/f", "to/other"):
        save(job.mounts[3] / name, b"kept")
    flushed = copy_stores(job, scratch / "flushed")
    for name in ("f", "d"):
        (job.mounts[3] / "from" / name).rename(job.mounts[3] / "to" / name)
    out = scratch / "out"
    rescue(*with_records_of(copy_stores(job, scratch / "later"), flushed, behind), out, status=1)
    where = "from" if behind == (2, 3) else "to"
    assert (out / where / "f").read_bytes() == (out / where / "d/f").read_bytes() == b"kept"
    assert not (out / "lost+found").exists()


@pytest.mark.medium
def test_flushed_files_keep_their_names_whether_or_not_a_split_was_flushed(start_job, monkeypatch, scratch):
    crowd.split_early(monkeypatch, crowd.MANY)
    job = start_job(3, "--no-passthrough")
    (job.mounts[1] / "d").mkdir()
    wanted = {f"d/{number}": b"kept" for number in range(crowd.MANY // 2)}
    # The inode records only its latest name, so the others depend on their entries.
    save(job.mounts[1] / "first", b"kept")
    for name in [*wanted, "latest"]:
        os.link(job.mounts[1] / "first", job.mounts[1] / name)
    sync_directory(job.mounts[1] / "d")
    assert not (folder(job.stores[2]) / "journal").exists()
    flushed = copy_stores(job, scratch / "flushed")
    make_split(job, job.mounts[2] / "d")
    # The shards are flushed before the split is committed, so only the home can be behind.
    has_all(with_records_of(copy_stores(job, scratch / "later"), flushed, [1]), scratch / "behind", wanted)
    has_all(lose_databases(job, scratch / "cut"), scratch / "out", wanted)


@pytest.mark.medium
def test_a_flushed_move_out_of_a_split_directory_holds_although_the_shards_missed_it(start_job, monkeypatch, scratch):
    crowd.split_early(monkeypatch, crowd.MANY)
    job = start_job(3, "--no-passthrough")
    top, names = job.mounts[1], [str(number) for number in range(crowd.MANY // 2)]
    for name in ["to", "from", *(f"from/{name}" for name in names)]:
        (top / name).mkdir()
    make_split(job, top / "from")
    sync_directory(top / "from")
    flushed = copy_stores(job, scratch / "flushed")
    for name in names:
        (top / "from" / name).rename(top / "to" / name)
    sync_directory(top / "to")
    (top / "from").chmod(0o700)
    rescue(*with_records_of(copy_stores(job, scratch / "later"), flushed, [0, 2]), scratch / "out", status=1)
    assert set(os.listdir(scratch / "out/to")) == set(names) and not os.listdir(scratch / "out/from")


def test_a_file_keeps_its_name_without_what_was_added_later(start_job, scratch):
    job = start_job(1, "--no-passthrough")
    for name in ("log", "damaged"):
        save(job.mounts[0] / name, b"flushed")
        with open(job.mounts[0] / name, "ab") as file:
            file.write(b", and not")
    [store] = boot_again(copy_stores(job, scratch / "cut"))
    for name, length in (("log", 8), ("damaged", 6)):
        os.truncate(data_file(store, (job.mounts[0] / name).stat().st_ino), length)
    assert list(rescue(store, scratch / "out", status=1)["problems"]) == ["damaged"]
    assert (scratch / "out/log").read_bytes() == b"flushed,"


def test_a_resume_notices_the_loss_of_what_an_open_file_had_flushed(start_job):
    job = start_job(1, "--no-passthrough")
    with opened(job.mounts[0] / "f") as fd, open(os.devnull) as nothing:
        os.write(fd, b"flushed")
        os.fsync(fd)
        part = data_file(job.stores[0], os.fstat(fd).st_ino)
        os.kill(job.pids[0], signal.SIGKILL)
        wait_until(lambda: not job.running(), "the daemon has died")
        os.dup2(nothing.fileno(), fd)
    os.truncate(part, 3)
    assert "should hold 7 bytes" in job.stagectl("up", *job.options, "--resume", status=1).stderr


@pytest.mark.medium
def test_the_journal_does_not_grow_with_the_changes(start_job, scratch):
    job = start_job(1, "--no-passthrough")
    save(job.mounts[0] / "f", b"kept")
    for number in range(200):
        os.setxattr(job.mounts[0] / "f", "user.note", noise(60 * KIB, number))
    os.setxattr(job.mounts[0] / "f", "user.note", b"the last")
    sync_directory(job.mounts[0])
    sizes = {path.name: path.stat().st_size for path in folder(job.stores[0]).glob("[mj]*")}
    assert sizes["journal"] < 3 * MIB and sizes["meta.db"] <= 4 * MIB
    has_all(lose_databases(job, scratch / "cut"), scratch / "out", {"f": b"kept"})
    assert os.getxattr(scratch / "out/f", "user.note") == b"the last"


def test_the_journal_stands_in_for_a_damaged_database_of_this_boot(start_job, scratch):
    job = start_job(1, "--no-passthrough")
    save(job.mounts[0] / "f", b"kept")
    stores = copy_stores(job, scratch / "copy")
    os.truncate(folder(stores[0]) / "meta.db", 2 * PAGE)
    has_all(stores, scratch / "out", {"f": b"kept"})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_journal_gives_way_to_the_database(start_job, scratch, seed):
    job = start_job(1, "--no-passthrough")
    (job.mounts[0] / "first").write_text("first")
    save(job.mounts[0] / "f", b"kept")
    stores = boot_again(copy_stores(job, scratch / "cut"))
    os.truncate(folder(stores[0]) / "journal", random.Random(seed).randrange(600))
    has_all(stores, scratch / "out", {"first": b"first", "f": b"kept"})
