"""A copy is faithful, goes where the rules say, and holds the files that were chosen."""

import os
import pty
import re
import subprocess

import pytest
from harness.files import KIB, MIB, assert_same, noise, opened
from harness.host import HERE, run, stagectl
from harness.staging import PIECE, big, causes, describe, stage, temps, texts, write


def make_zoo(top):
    write(top, {"empty": b"", "small": noise(5000), "edge": noise(MIB), "over": noise(MIB + 1, 1),
                "sub/deep/pieces": big(2 * PIECE + 12345), "locked/inner/file": "x", "n" * 255: "long",
                os.fsdecode(b"\xff\xfe not utf-8"): "bytes", "new\nline \"'$(x)\\": "quotes", "-rf": "dash",
                **{f"many/{number}": str(number) for number in range(600)}})
    (top / "void").mkdir()
    for name, target in {"link": "small", "dangling": "/no/such", "loop": "loop", "sub/up": ".."}.items():
        (top / name).symlink_to(target)
    os.link(top / "small", top / "sub/hard")
    os.link(top / "small", top / "many/hard")
    os.link(top / "over", top / "sub/deep/hard")
    for name in ("small", "sub", "sub/deep/pieces", "locked/inner/file", "."):
        os.setxattr(top / name, "user.origin", os.fsencode(name) + b"\0\xff")
    os.setxattr(top / "empty", "user.nothing", b"")
    for name, mode in {"edge": 0o755, "over": 0o640, "locked/inner/file": 0o400, "void": 0o1777,
                       "locked/inner": 0o555, "locked": 0o500}.items():
        (top / name).chmod(mode)
    for number, path in enumerate([*top.rglob("*"), top]):
        os.utime(path, ns=(0, 1_500_000_000_123_456_789 + number), follow_symlinks=False)
    return top


@pytest.mark.medium
@pytest.mark.concurrent
@pytest.mark.parametrize("options", [[], ["--verify", "--atomic"]])
def test_a_tree_survives_the_round_trip(scratch, bbs, options):
    wanted = describe(make_zoo(scratch / "in"))
    first = stage("in", *options, scratch / "in", bbs[1] / "tree")
    assert describe(bbs[2] / "tree") == wanted
    second = stage("out", *options, bbs[0] / "tree", scratch / "out")
    assert describe(scratch / "out") == wanted
    for result in (first, second):
        assert (result["files"], result["directories"], result["warnings"]) == (617, 7, [])
        assert result["done_bytes"] == result["total_bytes"]
    assert stage("in", *options, scratch / "in", bbs[0] / "tree")["unchanged"] == 617
    assert stage("out", *options, bbs[2] / "tree", scratch / "out")["unchanged"] == 617
    assert describe(scratch / "out") == describe(bbs[0] / "tree") == wanted


@pytest.mark.parametrize("layout", ["local", "stripe"])
def test_other_layouts_and_threads_in_place_of_io_uring(scratch, start_job, monkeypatch, layout):
    monkeypatch.setenv("STAGEFS_NO_IO_URING", "1")
    job = start_job(2, "--layout", layout, "--no-passthrough")
    wanted = describe(write(scratch / "in", {"large": big(PIECE + 5 * MIB + 1), "a": "1", "b": "2", "c": "3"}))
    stage("in", "--verify", scratch / "in", job.mounts[0] / "tree")
    stage("out", "--verify", job.mounts[1] / "tree", scratch / "out")
    assert describe(scratch / "out") == wanted
    assert "threads in place of io_uring" in job.log_tails()


def test_a_plain_user_gets_back_into_closed_directories(scratch, start_job, plain_user):
    job, out = start_job(2, host=plain_user), plain_user.home / "out"
    script = "mkdir -p t/ro/shut/in; echo $1 >t/ro/shut/in/f; echo $1 >t/ro/g; chmod 0 t/ro/shut t/ro/g; chmod 555 t/ro"
    for version in ("one", "two"):
        plain_user.run("sh", "-ec", f"! test -d t || chmod -R u+rwX t; {script}", "sh", version, cwd=job.mounts[0])
        stage("out", "--verify", job.mounts[0] / "t", out, host=plain_user)
        assert plain_user.run("stat", "-c%a", "ro", "ro/shut", "ro/g", cwd=out).stdout.split() == ["555", "0", "0"]
    plain_user.run("chmod", "-R", "u+rwX", out)
    assert texts(out) == {"ro/shut/in/f": "two\n", "ro/g": "two\n"}


@pytest.mark.parametrize("size, offsets", [(1 << 40, [0, 5 << 30, (1 << 39) + 4096]), (512 * KIB, [64 * KIB]),
                                           (3 * PIECE, [])])
def test_holes_stay_holes(scratch, bb, size, offsets):
    with open(scratch / "sparse", "wb") as file:
        file.truncate(size)
        for offset in offsets:
            os.pwrite(file.fileno(), noise(8192, offset), offset)
    assert stage("in", "--verify", scratch / "sparse", bb)["bytes"] == 8192 * len(offsets)
    assert stage("out", "--verify", bb / "sparse", scratch / "back")["bytes"] == 8192 * len(offsets)
    assert (scratch / "back").stat().st_size == size
    assert (scratch / "back").stat().st_blocks * 512 <= 16384 * len(offsets)
    with open(scratch / "back", "rb") as file:
        for offset in offsets:
            assert os.pread(file.fileno(), 9000, offset) == noise(8192, offset) + bytes(808)


def test_a_source_is_asked_about_holes_only_where_it_may_have_them(pfs, bb):
    files = {"dense": big(2 * PIECE + 5), "short": big(5 * MIB), "holed": big(PIECE) + bytes(PIECE)}
    write(pfs.backing, {**files, "holed": big(PIECE)})
    os.truncate(pfs.backing / "holed", 2 * PIECE)
    pfs.set(seeks=1, log="")
    assert stage("in", pfs.path, bb)["bytes"] == 3 * PIECE + 5 * MIB + 5
    asked = [entry[2] for entry in pfs.log() if entry[1] == "seek"]
    assert asked.count("/short") == 0 and asked.count("/dense") <= 2 and 0 < asked.count("/holed") <= 5
    for name, content in files.items():
        assert_same((bb / name).read_bytes(), content)


@pytest.mark.parametrize("way", ["in", "out"])
@pytest.mark.parametrize("offsets", [[0], [0, 3 * PIECE - MIB]], ids=["head", "head and tail"])
def test_room_that_was_allocated_and_never_written_is_not_copied(scratch, bb, way, offsets):
    source, target = (scratch / "f", bb / "f") if way == "in" else (bb / "f", scratch / "f")
    source.touch()
    with opened(source) as fd:
        os.posix_fallocate(fd, 0, 3 * PIECE)
        for offset in offsets:
            os.pwrite(fd, noise(MIB), offset)
        if os.lseek(fd, 0, os.SEEK_HOLE) == 3 * PIECE:
            pytest.skip("this file system takes such room for data")
    assert stage(way, source, target)["bytes"] < 2 * PIECE
    assert_same(target.read_bytes(), source.read_bytes())


def test_a_stage_out_asks_no_other_node_about_a_dense_files_holes(scratch, trio, bb):
    def calls():
        return sum(node["network"]["calls_sent"] for node in trio.status()["nodes"])

    stage("in", write(scratch, {"dense": big(9 * PIECE)}) / "dense", bb)
    with opened(bb / "dense", os.O_RDONLY) as fd:
        before = calls()
        assert os.lseek(fd, 0, os.SEEK_HOLE) == 9 * PIECE
        assert calls() > before, "the question goes to other nodes"
    before, seconds = calls(), stage("out", bb / "dense", scratch / "out")["seconds"]
    # Asking for each block would take over 200. The nodes also report their progress.
    assert calls() - before < 130 + 50 * seconds


def test_a_file_that_several_nodes_wrote_comes_out_whole(scratch, bbs):
    content = big(2 * PIECE + 3 * MIB)
    (bbs[0] / "shared").touch()
    spans = [(2 * PIECE + 7, len(content)), (0, PIECE - 100), (PIECE - 100, 2 * PIECE + 7)]
    for node, (start, end) in enumerate(spans):
        with open(bbs[node] / "shared", "r+b") as file:
            file.seek(start)
            file.write(content[start:end])
    result = stage("out", bbs[0] / "shared", scratch / "out")
    assert_same((scratch / "out").read_bytes(), content)
    assert {node["node"]: node["bytes"] for node in result["nodes"]} == {0: 3 * MIB, 1: PIECE, 2: PIECE}


def test_special_files_are_skipped_with_a_warning(scratch, bb):
    os.mkfifo(write(scratch / "in", {"file": "x"}) / "fifo")
    result = stage("in", scratch / "in", bb / "tree")
    assert os.listdir(bb / "tree") == ["file"]
    assert result["skipped"] == 1 and "fifo is a device, a socket or a FIFO" in result["warnings"][0]


def test_dereference_follows_links_in_and_out_of_the_mount(scratch, bbs):
    write(scratch, {"far/dir/a": "far a", "far/b": "far b", "in/own": "own"})
    for name, target in {"dir": "../far/dir", "b": scratch / "far/b", "again": "own"}.items():
        (scratch / "in" / name).symlink_to(target)
    stage("in", "--dereference", scratch / "in", bbs[1] / "tree")
    assert texts(bbs[1] / "tree") == {"own": "own", "again": "own", "b": "far b", "dir/a": "far a"}

    top = write(bbs[1], {"run/own": "own", "other/c": "c"}) / "run"
    links = {"up": "../other", "absolute": bbs[1] / "other/c", "chain": "absolute", "far": scratch / "far",
             "climb": os.path.relpath(scratch / "far/b", top), "again": "own"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    stage("out", "--dereference", "--remove", top, scratch / "out")
    assert texts(scratch / "out") == {"own": "own", "again": "own", "up/c": "c", "absolute": "c", "chain": "c",
                                      "far/b": "far b", "far/dir/a": "far a", "climb": "far b"}
    assert not (top / "own").exists() and (bbs[1] / "other/c").exists() and (scratch / "far/b").exists()


@pytest.mark.parametrize("words, wanted", [
    (["d", "@new"], {"new/a"}),
    (["d/", "@old/"], {"old/a"}),
    (["d/.", "@x/y/z"], {"x/y/z/a"}),
    (["f", "@new"], {"new"}),
    (["f", "@old"], {"old/f"}),
    (["f", "@new/"], {"new/f"}),
    (["f", "d", "@new"], {"new/f", "new/d/a"}),
    (["--into", "d", "@new"], {"new/d/a"}),
    (["--into", "to-d/", "@new"], {"new/to-d/a"}),
    (["to-d", "@to-old"], {"old/a"}),
    (["f", "f", "@new"], {"new/f"}),
])
@pytest.mark.parametrize("direction", ["in", "out"])
def test_what_becomes_of_dst(scratch, bb, direction, words, wanted):
    here, there = (scratch, bb) if direction == "in" else (bb, scratch)
    write(here, {"d/a": "a", "f": "f"})
    (here / "to-d").symlink_to("d")
    write(there, {"old/kept": "kept"})
    (there / "to-old").symlink_to("old")
    for _ in range(2):
        stagectl(direction, *[word.replace("@", f"{there}/") for word in words], cwd=here)
        assert set(texts(there)) == wanted | {"old/kept"}


def test_the_whole_mount_is_a_source_and_a_target(scratch, start_job):
    job = start_job(1)
    stage("in", write(scratch / "in", {"d/a": "a"}), job.mounts[0])
    stage("out", job.mounts[0], scratch / "out")
    stage("out", "--into", job.mounts[0], scratch / "into")
    assert texts(scratch / "out") == texts(scratch / "into/m0") == {"d/a": "a"}


@pytest.mark.parametrize("rules", [
    ["--exclude", "*.log"],
    ["--exclude", "/a.log", "--exclude", "tmp/"],
    ["--include", "*/", "--include", "*.h5", "--exclude", "*"],
    ["--include", "*.h5", "--exclude", "*"],
    ["--exclude", "run/*.h5"],
    ["--exclude", "/run/**.h5"],
    ["--include", "/run/***", "--exclude", "*"],
    ["--exclude", "**/tmp", "--exclude", "[a-b].?5"],
])
def test_patterns_choose_what_rsync_chooses(scratch, bb, rules):
    names = ["a.log", "b.h5", "tmp", "run/a.log", "run/c.h5", "run/tmp/d.h5", "x/run/e.h5", "x/[y]"]
    write(scratch / "in", dict.fromkeys(names, ""))
    run("rsync", "-a", *rules, f"{scratch}/in/", scratch / "rsync")
    stage("in", *rules, scratch / "in", bb / "tree")
    assert set(describe(bb / "tree")) == set(describe(scratch / "rsync"))
    (scratch / "rsync-into").mkdir()
    run("rsync", "-a", *rules, scratch / "in/run", scratch / "in/a.log", scratch / "rsync-into")
    stage("in", *rules, scratch / "in/run", scratch / "in/a.log", bb / "into")
    assert set(describe(bb / "into")) == set(describe(scratch / "rsync-into"))


def test_a_dry_run_lists_what_would_be_copied_and_changes_nothing(scratch, bb):
    write(bb, {"same": "1", "d/changed": "2"})
    stage("out", bb, scratch / "out")
    write(bb, {"d/changed": "33", "e/new\n": "4"})
    before = describe(scratch / "out")
    lines = stagectl("out", "--dry-run", "--remove", bb, scratch / "out").stdout.splitlines()
    assert sorted(lines[:-1]) == [f"{bb}/{name} -> {scratch}/out/{name}" for name in ("d/changed", "e/new\\n")]
    assert lines[-1] == "would stage out 2 files, 3 B, 1 unchanged"
    assert len(stage("out", "--dry-run", bb, scratch / "no/such")["plan"]) == 3
    assert describe(scratch / "out") == before and not (scratch / "no").exists() and len(texts(bb)) == 3


@pytest.mark.parametrize("save", [
    lambda text: text,
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: text.replace(" /", "\t /").replace("\n", " \n\n \t\n# a comment\n") + "#",
    lambda text: text.rstrip("\n"),
])
def test_a_manifest_reads_the_same_however_it_was_saved(scratch, bb, save):
    write(scratch, {"a": "a", "b c": "b", "#d": "d"})
    write(bb, {"result": "r"})
    text = f'{scratch}/a {bb}/x/1\n"{scratch}/b c" "{bb}/x/2 2"\n{bb}/result {scratch}/y/z\n #d"{bb}/x/\n'
    (scratch / "list").write_bytes(save(text).encode())
    assert stage("in", "--manifest", "list", cwd=scratch)["direction"] == "in and out"
    assert texts(bb / "x") == {"1": "a", "2 2": "b", "#d": "d"} and texts(scratch / "y") == {"z": "r"}


def test_bad_manifest_lines_are_named_before_anything_is_copied(scratch, bb):
    write(scratch, {"a": "a"})
    lines = [f"{scratch}/a {bb}/a", "", "one", "one two three", f"{scratch}/a {scratch}/b", f"{bb}/a {bb}/b"]
    errors = stagectl("in", "--manifest", "-", input="\n".join(lines), status=1).stderr
    assert re.findall(r"line (\d+): (expected|neither|both)", errors) == [
        ("3", "expected"), ("4", "expected"), ("5", "neither"), ("6", "both")]
    assert not os.listdir(bb)


@pytest.mark.slow
def test_a_long_manifest_with_a_missing_file(scratch, bb):
    names = [f"{'n' * 150}{number}" for number in range(1500)]
    write(scratch / "in", dict.fromkeys(names, "x"))
    manifest = "".join(f"{scratch}/in/{name} {bb}/\n" for name in [*names, "missing"])
    assert causes(stage("in", "--manifest", "-", input=manifest, status=1)) == {"missing": "No such file or directory"}
    assert sorted(os.listdir(bb)) == sorted(names)


def test_remove_waits_for_a_source_that_is_named_twice(scratch, bb):
    write(bb, {"a": "a"})
    stage("out", "--remove", "--manifest", "-", input=f"{bb}/a {scratch}/x/a\n{bb}/a {scratch}/y/a\n")
    assert texts(scratch) == {"x/a": "a", "y/a": "a"} and not os.listdir(bb)


@pytest.mark.parametrize("place, node_of", [("cyclic", lambda rank: rank % 3), ("block:2", lambda rank: rank // 2 % 3),
                                            ("node:2", lambda rank: 2)])
def test_place_puts_files_with_their_ranks(scratch, trio, bb, place, node_of):
    ranks = {**{f"run7.pe{rank:06}": rank for rank in range(8)}, "out.00010.h5": 10}
    write(scratch / "in", {**dict.fromkeys(ranks, noise(4096)), "run7.pe000005": big(PIECE + MIB)})
    stage("in", "--place", place, scratch / "in", bb)
    assert {name: list(trio.where(bb / name)) for name in ranks} == {name: [node_of(n)] for name, n in ranks.items()}


def test_a_stage_in_is_spread_evenly(scratch, trio, bb):
    write(scratch, {"large": big(3 * PIECE), **{f"d/{number}": noise(64 * KIB) for number in range(90)}})
    stage("in", scratch / "large", bb)
    assert trio.where(bb / "large") == dict.fromkeys(range(3), PIECE)
    assert [node["bytes"] for node in stage("in", scratch / "d", bb / "d")["nodes"]] == [30 * 64 * KIB] * 3


def test_tiny_files_of_large_directories_stay_at_their_homes(scratch, trio, bb):
    stage("in", write(scratch / "in", {f"{top}/{number}": "x" for top in "abc" for number in range(200)}), bb / "in")
    assert sorted(list(trio.where(bb / "in" / top)) for top in "abc") == [[0], [1], [2]]


@pytest.mark.medium
def test_one_summary_line_and_progress_only_where_it_is_wanted(scratch, bb):
    write(scratch, {"file": big(4 * MIB)})
    words = ["in", "--bwlimit", "8M", scratch / "file"]
    quiet = stagectl(*words, bb / "quiet")
    seconds = re.fullmatch(r"staged in 1 file, 4.0 MiB in ([\d.]+) s \(.*/s\)\n", quiet.stdout)[1]
    assert float(seconds) >= 0.5 and not quiet.stderr
    logged = stagectl(*words, "--progress", bb / "logged").stderr
    assert re.match(r"stagectl: \d+% of ", logged) and "\r" not in logged

    ours, theirs = pty.openpty()
    process = HERE.start(HERE.programs["stagectl"], *words, bb / "shown", stdout=subprocess.DEVNULL, stderr=theirs)
    assert process.wait() == 0
    os.write(theirs, b"$")
    shown = ""
    while not shown.endswith("$"):  # a terminal hands on its text in pieces, and later
        shown += os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert re.match(r"\r\[[# ]{20}\] \d+% of .*/s", shown) and shown.endswith("\r\033[K$")
    assert not temps(bb)


@pytest.mark.parametrize("words", [
    "in a", "in --manifest m a b", "in --remove a b", "out --place cyclic a b", "in --place block:0 a b",
    "in --place near a b", "out --bwlimit fast a b", "out --bwlimit 0 a b", "out --max-writers 0 a b",
    "in --exclude [a a b", "in --async --dry-run a b", "wait x", "cancel", "cancel -- -1"])
def test_wrong_words_exit_2(words):
    assert stagectl(*words.split(), status=2).stderr.startswith("stagectl: ")
