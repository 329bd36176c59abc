"""A repeated transfer copies what is missing or changed and nothing else, and loses neither side's changes."""

import mmap
import os

import pytest
from harness.files import MIB, assert_same, opened
from harness.host import stagectl, wait_until
from harness.staging import PIECE, big, describe, kept, stage, temps, texts, write


def rewrite(path, text):
    """With the same size and the same modification time."""
    before = path.stat()
    with open(path, "r+") as file:
        file.write(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_what_is_missing_or_changed_comes_in_again(scratch, bb):
    source = write(scratch / "in", dict.fromkeys(["same", "changed", "lost", "spoilt"], "old"))
    stage("in", source, bb)
    rewrite(source / "changed", "new")
    rewrite(bb / "spoilt", "bad")
    (bb / "lost").unlink()
    result = stage("in", source, bb)
    assert (result["files"], result["unchanged"]) == (3, 1)
    assert kept(bb) == {**texts(source), "spoilt.conflict": {"bad"}}
    assert len(result["warnings"]) == 1 and "spoilt replaces a file that was changed" in result["warnings"][0]


@pytest.mark.medium
def test_changes_within_a_second_show_where_times_have_only_seconds(pfs, bb):
    pfs.set(seconds=1)
    for text in ("one", "two"):
        write(pfs.backing, {"d/file": text})
        stage("in", pfs.path / "d", bb)
        assert texts(bb) == {"file": text}
    assert "exact modification times" not in str(stage("out", bb, pfs.path / "copy")["warnings"])
    os.utime(bb / "file", ns=(0, 1_000_000_123))
    assert "exact modification times" in str(stage("out", bb, pfs.path / "other")["warnings"])
    assert stage("out", bb, pfs.path / "other")["unchanged"] == 1


def test_changes_show_on_every_data_path(scratch, start_job, data_path):
    job = start_job(1, *data_path)
    top = write(job.mounts[0] / "d", dict.fromkeys(["same", "written", "mapped", "replaced", "opened"], "old"))
    stage("out", top, scratch / "out")
    rewrite(top / "written", "new")
    with opened(top / "mapped") as fd, mmap.mmap(fd, 3) as mapping:
        mapping[:] = b"new"
    write(top, {"next": "new"})
    (top / "next").rename(top / "replaced")
    with opened(top / "opened") as fd:
        os.read(fd, 3)
    result = stage("out", top, scratch / "out")
    assert texts(scratch / "out") == texts(top)
    assert (result["files"], result["unchanged"], result["warnings"]) == (3, 2, [])


def test_new_modes_times_and_attributes_go_out_without_the_data(scratch, bb):
    write(bb, {"file": "content"})
    stage("out", bb, scratch / "out")
    (bb / "file").chmod(0o600)
    os.setxattr(bb / "file", "user.note", b"later")
    os.utime(bb / "file", ns=(0, 12345))
    for _ in range(2):
        assert stage("out", bb, scratch / "out")["bytes"] == 0
        assert describe(scratch / "out") == describe(bb)


def test_only_the_changed_blocks_of_a_large_file_go_out_again(scratch, bb):
    content = bytearray(big(2 * PIECE))
    write(bb, {"file": content})
    stage("out", bb / "file", scratch / "out")
    for offset in (PIECE + 5, 7):
        content[offset] ^= 1
        with opened(bb / "file") as fd:
            os.pwrite(fd, content[offset:offset + 1], offset)
        result = stage("out", "--backup", bb / "file", scratch / "out")
        assert (result["bytes"], result["reused_bytes"]) == (2 * MIB, 2 * PIECE - 2 * MIB)
        assert_same((scratch / "out").read_bytes(), content)
        assert (scratch / "out.prev").read_bytes()[offset] == content[offset] ^ 1

    with opened(scratch / "out") as fd:
        os.pwrite(fd, b"spoilt", 9 * MIB)
    assert stage("out", bb / "file", scratch / "out")["reused_bytes"] == 0
    assert_same((scratch / "out").read_bytes(), content)


def test_blocks_are_not_taken_from_a_target_that_was_linked_since(scratch, bb):
    def out(*names):
        # The lines of a manifest start in the order of their targets, and the first name met is the one copied.
        return stage("out", "--manifest", "-", input="".join(f"{bb}/{name} {scratch}/{name}\n" for name in names))

    content = big(PIECE + MIB)
    write(bb, {"b": content})
    out("b")
    os.link(bb / "b", bb / "a")
    for first_byte, names in ((b"x", "ab"), (content[:1], "b")):
        with opened(bb / "b") as fd:
            os.pwrite(fd, first_byte, 0)
        out(*names)
    assert_same((scratch / "b").read_bytes(), content)


def test_what_came_in_does_not_go_back(scratch, bb):
    home = write(scratch / "case", dict.fromkeys(["input", "edited there", "edited here", "deleted there"], "old"))
    stage("in", home, bb / "first")
    stage("in", home, bb / "second")
    (bb / "first").rename(bb / "case")
    before = (home / "input").stat()
    write(home, {"edited there": "theirs"})
    (home / "deleted there").unlink()
    write(bb / "case", {"edited here": "ours", "result": "new"})
    result = stage("out", bb / "case", home)
    assert texts(home) == {"input": "old", "edited there": "theirs", "edited here": "ours", "result": "new",
                           "deleted there": "old"}
    assert ((home / "input").stat().st_ino, (home / "input").stat().st_ctime_ns) == (before.st_ino, before.st_ctime_ns)
    assert len(result["warnings"]) == 1 and "edited there is as it was staged in" in result["warnings"][0]
    assert stage("out", bb / "second", scratch / "elsewhere")["files"] == 4


@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize("new_inode", [False, True])
def test_if_both_sides_changed_both_are_kept(scratch, bb, direction, new_inode):
    home = write(scratch / "case", {"file": "old"})
    stage("in", home, bb)
    if new_inode:
        (bb / "file").unlink()
    write(home, {"file": "outside"})
    write(bb, {"file": "inside!"})
    source, target = (home, bb) if direction == "in" else (bb, home)
    lost = (target / "file").read_text()
    result = stage(direction, source, target)
    [aside] = set(os.listdir(target)) - {"file"}
    assert texts(target) == {"file": (source / "file").read_text(), aside: lost}
    assert result["conflicts"] == 1 and "both changed" in result["warnings"][0] and aside in result["warnings"][0]
    assert stage(direction, source, target)["files"] == 0


@pytest.mark.parametrize("direction", ["in", "out"])
def test_backup_keeps_what_is_replaced(scratch, bb, direction):
    source, target = (scratch / "d", bb) if direction == "in" else (bb, scratch / "d")
    for version in "123":
        write(source, {"ckpt": version})
        stage(direction, "--backup", source, target)
    stage(direction, "--backup", source, target)
    assert texts(target) == {"ckpt": "3", "ckpt.prev": "2"}


def test_no_copy_of_an_input_goes_back_over_a_result(scratch, bb):
    home = write(scratch / "case", {"file": "input"})
    for member in range(6):
        stage("in", home, bb / str(member))
    stage("out", "--remove", write(bb / "5", {"file": "result"}), home)
    assert stage("out", bb / "0", home)["skipped"] == 1 and texts(home) == {"file": "result"}
    assert stage("out", write(bb / "1", {"file": "rival"}), home)["conflicts"] == 1


def test_a_file_is_not_taken_for_its_twin(pfs, bb):
    pfs.set(seconds=1)

    def make_twins():
        write(pfs.backing, {"one/file": "1", "two/file": "2"})
        return len({int(path.stat().st_ctime) for path in pfs.backing.glob("*/file")}) == 1

    wait_until(make_twins, "both were written in one second")
    for name, text in (("one", "1"), ("two", "2")):
        (pfs.backing / name).rename(pfs.backing / "case")
        stage("in", pfs.path / "case", bb)
        assert texts(bb) == {"file": text}
        (pfs.backing / "case").rename(pfs.backing / name)


def test_a_target_that_someone_linked_is_still_watched(scratch, bb):
    stage("out", write(bb, {"file": "new"}), scratch / "out")
    os.link(scratch / "out/file", scratch / "snapshot")
    rewrite(scratch / "out/file", "bad")
    stage("out", "--remove", bb, scratch / "out")
    assert kept(scratch / "out") == {"file": "new", "file.conflict": {"bad"}}


def test_a_backup_overwrites_no_file_of_the_transfer(scratch, bb):
    write(scratch, {"a": "oldest", "n" * 255: "old"})
    write(bb, {"a": "new", "a.prev": "ours", "n" * 255: "long"})
    assert len(stage("out", "--backup", bb, scratch)["warnings"]) == 2
    assert texts(bb).items() <= texts(scratch).items() and {"oldest", "old"} <= set(texts(scratch).values())
    manifest = f"{bb}/a {scratch}/b\n{bb}/a.prev {scratch}/b.prev\n"
    assert "would overwrite" in stagectl("out", "--backup", "--manifest", "-", input=manifest, status=1).stderr


def test_remove_frees_what_is_safe_and_keeps_what_is_open(scratch, bbs):
    write(bbs[1], {"d/done": "done", "earlier": "earlier", "large": big(3 * MIB)})
    os.link(bbs[1] / "d/done", bbs[1] / "twin")
    (bbs[1] / "link").symlink_to("twin")
    stage("out", bbs[1] / "earlier", f"{scratch}/")
    with opened(bbs[2] / "open") as fd:
        os.write(fd, b"so far")
        result = stage("out", "--remove", bbs[0], scratch)
        assert [path.name for path in sorted(bbs[0].rglob("*"))] == ["d", "open"]
        assert result["removed"] == 5 and len(result["warnings"]) == 1
        assert "open is still open for writing" in result["warnings"][0]
        assert (scratch / "open").read_text() == "so far"
        os.write(fd, b", and more")
    assert not stage("out", "--remove", bbs[0], scratch)["warnings"]
    assert (scratch / "open").read_text() == "so far, and more" and os.listdir(bbs[0]) == ["d"]
    assert (scratch / "twin").samefile(scratch / "d/done") and (scratch / "link").read_text() == "done"


def test_a_changed_file_keeps_its_hard_links(scratch, bb):
    write(bb, {"a": "old"})
    for name in "bc":
        os.link(bb / "a", bb / name)
    stage("out", bb, scratch / "out")
    write(bb, {"b": "new"})
    (scratch / "out/c").unlink()
    assert not stage("out", bb, scratch / "out")["warnings"]
    assert describe(scratch / "out") == describe(bb) and not temps(scratch)


def test_down_counts_only_files_without_a_copy(scratch, start_job):
    job = start_job(2)
    stagectl("in", write(scratch / "in", {"input": "x", "large": big(PIECE + 1)}), job.mounts[0] / "in")
    write(job.mounts[1], {"saved/a": "a", "forgotten/b": "b", "forgotten/c": "c"})
    stagectl("out", job.mounts[0] / "saved", scratch / "out")
    done = job.down("--discard")
    assert " 2 " in done.stdout + done.stderr and "never staged out" in done.stdout + done.stderr


def test_a_removed_attribute_goes_from_the_copy_but_not_from_an_original(scratch, bb):
    original = write(scratch, {"original": "x"}) / "original"
    os.setxattr(original, "user.gone", b"1")
    stage("in", original, bb / "file")
    os.setxattr(bb / "file", "user.stays", b"2")
    stage("out", bb / "file", scratch / "copy")
    os.removexattr(bb / "file", "user.gone")
    for target in (scratch / "copy", original):
        assert stage("out", bb / "file", target)["unchanged"] == 1
    assert os.listxattr(scratch / "copy") == ["user.stays"] and "user.gone" in os.listxattr(original)
