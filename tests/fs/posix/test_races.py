"""Nodes race each other. Each test judges the outcome; the deadline catches a deadlock."""

import os
import random
import threading
from collections import Counter
from pathlib import Path

import pytest

from harness.files import (CHUNK, KIB, RENAME_EXCHANGE, RENAME_NOREPLACE, assert_everywhere, error_of, meanwhile,
                           opened, renameat2, snapshot, together)
from harness.host import wait_until
from harness.kernel_io import kept_size

pytestmark = pytest.mark.concurrent

ROUNDS = 12


def create_exclusively(path):
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))


# What each racer does with the contested name and a file of its own, what must be there first, and what losers get.
CONTESTS = {
    "O_EXCL": (lambda name, own: create_exclusively(name), None, "EEXIST"),
    "mkdir": (lambda name, own: name.mkdir(), None, "EEXIST"),
    "symlink": (lambda name, own: name.symlink_to(own.name), None, "EEXIST"),
    "link": (lambda name, own: os.link(own, name), None, "EEXIST"),
    "RENAME_NOREPLACE": (lambda name, own: renameat2(own, name, RENAME_NOREPLACE), None, "EEXIST"),
    "unlink": (lambda name, own: name.unlink(), create_exclusively, "ENOENT"),
    "rmdir": (lambda name, own: name.rmdir(), os.mkdir, "ENOENT"),
    "rename away": (lambda name, own: name.rename(own), create_exclusively, "ENOENT"),
}


@pytest.mark.parametrize("contest", CONTESTS)
def test_one_racer_wins(dirs, contest):
    act, prepare, refusal = CONTESTS[contest]
    racers = dirs * 2
    for turn in range(ROUNDS):
        name = f"prize{turn}"
        for number, directory in enumerate(racers):
            if not (directory / f"own{number}").exists():
                create_exclusively(directory / f"own{number}")
        if prepare:
            prepare(dirs[turn % 3] / name)
        inodes = [(directory / f"own{number}").stat().st_ino for number, directory in enumerate(racers)]
        errors = together(lambda number, here: error_of(act, here / name, here / f"own{number}"), racers)
        assert Counter(errors) == {None: 1, refusal: len(racers) - 1}
        assert [os.path.lexists(directory / name) for directory in dirs] == [not prepare] * 3
        if contest in ("link", "RENAME_NOREPLACE"):
            assert (dirs[2] / name).stat().st_ino == inodes[errors.index(None)]


def test_racing_creators_all_open_the_same_file(dirs):
    def write_own_byte(number, path):
        with opened(path) as fd:
            os.pwrite(fd, b"%d" % number, number)

    for turn in range(ROUNDS):
        together(write_own_byte, [directory / f"f{turn}" for directory in dirs * 2])
        assert_everywhere(dirs, f"f{turn}", b"012345")


def test_a_create_succeeds_while_another_node_keeps_removing_the_name(dirs):
    def remove():
        assert error_of(os.unlink, dirs[2] / "f") in (None, "ENOENT")

    def create(number, directory):
        for _ in range(40):
            with opened(directory / "f") as fd:
                os.pwrite(fd, b"%d" % number, number)
                assert os.pread(fd, 1, number) == b"%d" % number

    with meanwhile(remove):
        together(create, dirs[:2])


def test_every_rank_makes_the_same_parents(dirs):
    together(lambda rank, here: os.makedirs(here / f"qq/00000/{rank}", exist_ok=True), dirs * 4)
    assert sorted(map(int, os.listdir(dirs[1] / "qq/00000"))) == list(range(12))
    assert (dirs[2] / "qq/00000").stat().st_nlink == 14


def test_either_the_rmdir_or_the_create_inside_wins(dirs):
    for turn in range(2 * ROUNDS):
        name = f"d{turn}"
        (dirs[turn % 3] / name).mkdir()
        acts = [lambda: (dirs[1] / name).rmdir(), lambda: create_exclusively(dirs[2] / name / "f")]
        errors = together(lambda _, act: error_of(act), acts)
        assert errors in ([None, "ENOENT"], ["ENOTEMPTY", None])
        assert (dirs[0] / name / "f").exists() == (errors[1] is None)


def test_link_counts_add_up_after_links_and_unlinks_from_everywhere(dirs):
    (dirs[0] / "f").write_text("x")

    def churn(number, directory):
        (directory / f"d{number}").mkdir()
        for turn in range(ROUNDS):
            os.link(directory / "f", directory / f"d{number}/{turn}")
            if turn % 2:
                os.unlink(directory / f"d{number}/{turn - 1}")

    together(churn, dirs)
    assert [(directory / "f").stat().st_nlink for directory in dirs] == [1 + 3 * ROUNDS // 2] * 3


@pytest.mark.parametrize("record_bytes, count", [(17, 150), (4099, 60), (300 * KIB + 1, 4)])
def test_appends_lose_and_tear_nothing(dirs, record_bytes, count):
    def record(writer, number):
        return (b"%d:%04d;" % (writer, number) * (record_bytes // 7 + 1))[:record_bytes]

    def append(writer, directory):
        with opened(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
            for number in range(count):
                assert os.write(fd, record(writer, number)) == record_bytes

    together(append, dirs * 2)
    log = (dirs[1] / "log").read_bytes()
    assert len(log) == 6 * count * record_bytes
    records = [log[at:at + record_bytes] for at in range(0, len(log), record_bytes)]
    for writer in range(6):
        own = [found for found in records if found.startswith(b"%d:" % writer)]
        wrong = [number for number in range(count) if own[number:number + 1] != [record(writer, number)]]
        assert not wrong, f"these records of writer {writer} are lost, torn or out of order"


def test_appends_that_open_the_file_each_time_lose_nothing(dirs):
    def append(writer, directory):
        for number in range(30):
            with open(directory / "history", "a") as history:
                history.write(f"{writer} {number}\n")

    together(append, dirs)
    lines = (dirs[2] / "history").read_text().splitlines()
    assert sorted(lines) == sorted(f"{writer} {number}" for writer in range(3) for number in range(30))


@pytest.mark.parametrize("piece, start, count", [(1, 0, 300), (12, CHUNK - 1800, 300), (CHUNK // 3 + 5, 3, 18)])
def test_writers_to_neighbouring_bytes_keep_each_others(dirs, piece, start, count):
    def fill(writer, directory):
        with opened(directory / "f") as fd:
            for index in range(writer, count, 3):
                os.pwrite(fd, bytes([index % 255 + 1]) * piece, start + index * piece)

    together(fill, dirs)
    assert_everywhere(dirs, "f", bytes(start) + b"".join(bytes([index % 255 + 1]) * piece for index in range(count)))


def test_a_reader_never_sees_less_than_was_written_before_it_asked(dirs):
    written = 0
    piece = 40 * KIB

    def follow(directory):
        at_least = written
        with opened(directory / "f", os.O_RDONLY) as fd:
            size = os.fstat(fd).st_size
            assert size >= at_least * piece
            if at_least:
                assert os.pread(fd, 8, at_least * piece - 8) == b"%08d" % at_least
                assert int(os.pread(fd, 8, 0)) >= at_least

    with opened(dirs[1] / "f") as fd, meanwhile(lambda: follow(dirs[0]), lambda: follow(dirs[2])):
        for number in range(1, 100):
            os.pwrite(fd, b"%08d" % number, number * piece - 8)
            os.pwrite(fd, b"%08d" % number, 0)
            written = number


def test_writes_that_race_truncations_leave_one_file_that_all_agree_on(dirs):
    def write(directory, letter):
        with opened(directory / "f") as fd:
            for chunk in range(3):
                assert os.pwrite(fd, letter * 100, chunk * CHUNK + ord(letter) * 100) == 100

    (dirs[0] / "f").touch()
    with meanwhile(lambda: write(dirs[0], b"a"), lambda: write(dirs[1], b"b")):
        for turn in range(30):
            os.truncate(dirs[2] / "f", turn % 3 * CHUNK)
    content = (dirs[0] / "f").read_bytes()
    assert_everywhere(dirs, "f", content)
    assert not content.translate(None, b"ab\0")
    os.truncate(dirs[1] / "f", 0)
    os.truncate(dirs[2] / "f", 3 * CHUNK)
    assert_everywhere(dirs, "f", bytes(3 * CHUNK))


@pytest.mark.medium
def test_a_truncation_that_races_a_write_leaves_no_kernel_a_false_size(job, dirs, start_agent):
    agents = [start_agent(directory / "other") for directory in dirs]
    for number in range(100):
        together(lambda node, agent: agent.do(
            "os.close(fd)\nfd = os.open(path, os.O_RDWR | os.O_CREAT | (node and os.O_TRUNC))\n"
            "node or os.write(fd, b'x' * 100)", path=str(dirs[node] / str(number)), node=node), agents)
        if job.kind.endswith("passthrough"):  # The daemon learns of such a write only now.
            agents[0].do("os.fsync(fd)")
        size = len(agents[0].do("os.pread(fd, 200, 0)"))
        wait_until(lambda: all(kept_size(f"/proc/{agent.process.pid}/fd/{agent.do('fd')}") == size for agent in agents),
                   "every kernel has the size")


def test_a_writers_kernel_gets_the_true_size_once_another_node_opens_the_file(dirs, start_agent):
    writer = start_agent(dirs[0] / "f")
    writer.do("os.write(fd, b'x' * 100)")
    with opened(dirs[1] / "f"):
        wait_until(lambda: kept_size(f"/proc/{writer.process.pid}/fd/{writer.do('fd')}") == 100, "it has the size")


def test_a_file_that_keeps_being_replaced_is_never_missing_or_partial(dirs):
    (dirs[0] / "current").write_text("0" * 100)

    def replace(number, directory):
        (directory / f"d{number}").mkdir()
        for turn in range(25):
            (directory / f"d{number}/next").write_text(str(turn % 10) * 100)
            (directory / f"d{number}/next").rename(directory / "current")

    def read(directory):
        text = (directory / "current").read_text()
        assert text == text[:1] * 100 and text
        assert (directory / "current").stat().st_size == 100
        assert "current" in os.listdir(directory)

    with meanwhile(lambda: read(dirs[0]), lambda: read(dirs[2])):
        together(replace, dirs[1:])


def test_an_empty_directory_that_keeps_being_replaced_is_never_missing(dirs):
    (dirs[0] / "current").mkdir()
    with meanwhile(lambda: os.stat(dirs[0] / "current"), lambda: os.stat(dirs[2] / "current")):
        for turn in range(20):
            (dirs[turn % 3] / "next").mkdir()
            (dirs[1] / "next").rename(dirs[1] / "current")
    assert os.listdir(dirs[2]) == ["current"]
    assert dirs[2].stat().st_nlink == 3


@pytest.mark.medium
def test_exchanges_lose_no_file(dirs):
    for number, directory in enumerate(dirs):
        (directory / f"d{number}").mkdir()
        (directory / f"d{number}/f").write_text(str(number))

    def exchange(number, directory):
        for _ in range(ROUNDS):
            renameat2(directory / f"d{number}/f", directory / f"d{(number + 1) % 3}/f", RENAME_EXCHANGE)

    together(exchange, dirs)
    assert sorted((dirs[0] / f"d{number}/f").read_text() for number in range(3)) == ["0", "1", "2"]


@pytest.mark.medium
@pytest.mark.parametrize("count", [2, 3])
def test_directories_moved_into_each_other_make_no_loop(dirs, count):
    for turn in range(ROUNDS):
        (dirs[0] / str(turn)).mkdir()
        tops = [directory / str(turn) for directory in dirs[:count]]
        for number, top in enumerate(tops):
            (top / f"d{number}").mkdir()
        moves = [(top / f"d{number}", top / f"d{(number + 1) % count}/d{number}") for number, top in enumerate(tops)]
        errors = together(lambda _, move: error_of(os.rename, *move), moves)
        assert None in errors and set(errors) - {None} and set(errors) <= {None, "ENOENT", "EINVAL"}
        assert sorted(path.name for path in tops[0].rglob("*")) == [f"d{number}" for number in range(count)]


def test_a_listing_has_each_untouched_entry_once_while_others_come_and_go(dirs):
    stable = {f"stable-{number:04}-{'x' * 100}" for number in range(600)}
    for name in stable:
        create_exclusively(dirs[0] / name)

    def churn(node):
        names = [dirs[node] / f"passing-{node}-{number}" for number in range(8)]
        for action in (create_exclusively, os.unlink):
            for name in names:
                action(name)

    with meanwhile(lambda: churn(0), lambda: churn(1)):
        for turn in range(9):
            listed = Counter(name for name in os.listdir(dirs[turn % 3]) if name.startswith("stable"))
            assert listed == Counter(stable)


@pytest.mark.medium
def test_nodes_that_remove_what_the_others_have_cached_do_not_deadlock(dirs):
    gate = threading.Barrier(3, timeout=60)

    def work(node, directory):
        for turn in range(ROUNDS):
            create_exclusively(directory / f"{node}-{turn}")
            gate.wait()
            for other in range(3):
                os.stat(directory / f"{other}-{turn}")
            gate.wait()
            os.unlink(directory / f"{(node + 1) % 3}-{turn}")

    together(work, dirs)
    assert [os.listdir(directory) for directory in dirs] == [[]] * 3


@pytest.mark.medium
def test_a_storm_of_renames_listings_and_lookups_ends_with_every_file_in_one_place(dirs):
    for number, directory in enumerate(dirs):
        (directory / f"d{number}/sub{number}").mkdir(parents=True)
        for index in range(3):
            (directory / f"d{number}/f{number}{index}").write_text(f"f{number}{index}")
    names = sorted(path.name for path in dirs[0].glob("*/*"))

    def move(number, directory):
        chance = random.Random(number)
        for _ in range(30):
            source, target = (directory / f"d{index}" for index in chance.sample(range(3), 2))
            name = chance.choice(os.listdir(source) or ["none"])
            assert error_of(os.rename, source / name, target / name) in (None, "ENOENT")

    def look(directory):
        for number in range(3):
            for name in os.listdir(directory / f"d{number}"):
                assert error_of(os.chmod, directory / f"d{number}" / name, 0o700) in (None, "ENOENT")

    with meanwhile(lambda: look(dirs[1]), lambda: look(dirs[2])):
        together(move, dirs * 2)
    assert sorted(path.name for path in dirs[0].glob("*/*")) == names
    assert all(path.read_text() == path.name for path in dirs[1].glob("*/f*"))
    assert snapshot(dirs[0]) == snapshot(dirs[1]) == snapshot(dirs[2])
    assert sum((dirs[2] / f"d{number}").stat().st_nlink for number in range(3)) == 9


@pytest.mark.parametrize("make, items", [(Path.touch, 60), (Path.mkdir, 6)])
@pytest.mark.parametrize("target", ["doing/{}", "todo/{}.taken"])
def test_one_node_gets_each_item_of_a_queue_by_renaming_it(dirs, make, items, target):
    """A rename whose two lookups straddle another node's sees one inode under both names."""
    (dirs[0] / "todo").mkdir()
    (dirs[1] / "doing").mkdir()
    for item in range(items):
        make(dirs[2] / f"todo/{item}")
    start = threading.Barrier(len(dirs))

    def take(_, top):
        results = []
        for item in range(items):
            start.wait(30)
            results.append(error_of(os.rename, top / f"todo/{item}", top / target.format(item)))
        return results

    for results in zip(*together(take, dirs)):
        assert sorted(results, key=str) == ["ENOENT", "ENOENT", None]


def test_a_lookup_beside_a_nodes_own_exchange_caches_nothing_old(dirs):
    for name in "ab":
        (dirs[2] / name).touch()
    a, b = dirs[1] / "a", dirs[1] / "b"
    inodes = [a.stat().st_ino, b.stat().st_ino]
    with meanwhile(b.stat, b.stat):
        for _ in range(40):
            renameat2(a, b, RENAME_EXCHANGE)
            inodes.reverse()
            assert b.stat().st_ino == inodes[1]
