"""ior and mdtest make the calls that IOR and mdtest make for the same options."""

import json

import pytest

from harness.bench import bench, extents, moved, only, phases, result, sizes, trace


def offsets(calls):
    return moved(calls, "lseek")


def test_posix_segments_interleave_the_ranks(tmp_path):
    calls = trace("ior -b 8k -t 4k -s 2 -C -e", tmp_path, ranks=2)[1]
    names = [call.name for call in only(calls, "openat lseek write read fsync close")]
    assert names == ["openat", *["lseek", "write"] * 4, "fsync", "close", "openat", *["lseek", "read"] * 4, "close"]
    assert [call.arguments for call in only(calls, "openat")] == ["O_RDWR|O_CREAT, 0664", "O_RDONLY"]
    assert offsets(calls) == [8192, 12288, 24576, 28672] + [0, 4096, 16384, 20480]
    assert moved(calls, "write read") == [4096] * 8


def test_random_offsets_cover_the_file_once(tmp_path):
    both = trace("ior -b 37k -t 1k -z -w", tmp_path, ranks=2)
    assert offsets(both[0]) != sorted(offsets(both[0]))
    assert sorted(offsets(both[0]) + offsets(both[1])) == list(range(0, 74 * 1024, 1024))


@pytest.mark.parametrize("api, start", [("MPIIO", 0), ("MPIIO -c", 0), ("HDF5", 2048), ("HDF5 -c", 2048)])
def test_libraries_move_one_transfer_a_call(tmp_path, api, start):
    calls = trace(f"ior -a {api} -b 8k -t 4k", tmp_path, ranks=2)[1]
    expected = [(start + 8192, 4096), (start + 12288, 4096)]
    assert [extent for extent in extents(calls, "pwrite") if extent[1] == 4096] == expected
    assert extents(calls, "pread")[-2:] == expected


def test_o_direct_is_asked_for(tmp_path):
    # strace turns the open into a failure, so that the test does not depend on the file system below it.
    spy = ["strace", "-P", tmp_path / "testFile", "-e", "trace=openat", "-e", "inject=openat:error=EINVAL"]
    done = bench("ior -O useO_DIRECT=1 --dir", tmp_path, prefix=spy, status=1)
    assert "O_RDWR|O_CREAT|O_DIRECT" in done.stderr and "cannot open, with O_DIRECT," in done.stderr


def test_a_users_lines_work_as_they_are(tmp_path):
    for _ in range(2):  # the second replaces what the first kept
        bench("ior -v -a posix -w -W -k -F -g -Y -i 2 -b 8k -t 4k -o", tmp_path / "f", ranks=2)
    assert "Checked: 16384 bytes" in bench("ior -r -R -F -C -b 8k -t 2k -o f", cwd=tmp_path, ranks=2).stdout
    assert sizes(tmp_path) == {"f.00000000": 8192, "f.00000001": 8192}


DECK = """A title, which IOR passes over
IOR START
    api=posix  # or MPIIO
    testFile = /lustre/elsewhere/f
    blockSize=8K, transferSize=4k
    filePerProc=1
    multiFile=1
    repetitions=2
    keepFile=1
    writeFile=1
    verbose=1
    useFileView=0
    numTasks=2
RUN
    writeFile=0
    readFile=1
    reorderTasksConstant=1
run
    API=MPIIO
    filePerProc=0
    multiFile=0
    keepFile=0
    writeFile=1
    segmentCount=3
IOR STOP
nor is this read
"""


def test_a_deck_runs_each_test_with_the_settings_before_it(tmp_path):
    (tmp_path / "deck").write_text("\ufeff" + DECK, newline="\r\n")
    output = bench("ior --json -e -f", tmp_path / "deck", "--dir", tmp_path / "d", ranks=2).stdout
    reports = json.loads("[" + output.replace('\n{"format"', ',{"format"') + "]")
    assert [{name: phase["bytes"] for name, phase in phases(report).items()} for report in reports] == [
        {"write": 16384}, {"read": 16384}, {"write": 49152, "read": 49152}]
    assert [(report["parameters"]["api"], report["checked_bytes"], report["flushed"]) for report in reports] == [
        ("POSIX", 0, True), ("POSIX", 32768, False), ("MPIIO", 98304, True)]
    assert sizes(tmp_path / "d") == {f"f.0000000{rank}.{repeat}": 8192 for rank in range(2) for repeat in range(2)}


@pytest.mark.parametrize("old, new, words", [
    ("segmentCount=3", "segmentCount=three", "line 24: -s, --segments: 'three' is not"),
    ("segmentCount=3", "segmentCont=3", "line 24: 'segmentCont' is not"),
    ("segmentCount=3", "transferSize=3k", "test 3: the block size"),
    ("useFileView=0", "useFileView=1", "line 12: stagebench cannot do useFileView=1"),
    ("keepFile=0", "keepFile=no", "line 22: keepFile takes 0 or 1"),
    ("IOR START", "", "has no line IOR START"),
])
def test_a_wrong_deck_is_refused_before_its_first_test(tmp_path, old, new, words):
    (tmp_path / "deck").write_text(DECK.replace(old, new))
    assert words in bench("ior -f", tmp_path / "deck", "--dir", tmp_path / "d", status=2).stderr
    assert not (tmp_path / "d").exists()


def test_an_existing_file_is_used_and_left(tmp_path):
    (tmp_path / "f").write_bytes(b"x" * 10000)
    bench("ior -E -b 4k -t 4k -o", tmp_path / "f")
    data = (tmp_path / "f").read_bytes()
    assert data[4096:] == b"x" * 5904 and data[:16] != b"x" * 16


@pytest.mark.parametrize("options", ["-F -C", "-z -C", "-a MPIIO -c", "-a HDF5 -C", "-F -O stoneWallingWearOut=1"])
def test_a_deadline_cuts_phases_to_what_was_reached(tmp_path, options):
    report = result(f"ior -b 4k -t 512 -s 100000000 -D 30ms -W -w -r {options}", tmp_path, ranks=2)
    write, read = phases(report)["write"], phases(report)["read"]
    assert report["cut_short"]
    assert 0 < read["bytes"] <= write["bytes"] == 512 * write["operations"] < 1 << 30
    assert report["checked_bytes"] == write["bytes"] + read["bytes"]


@pytest.mark.parametrize("words", ["ior --preset io500-hard -s 3", "ior --preset io500-easy -b 2m",
                                   "mdtest --preset io500-hard -n 3", "mdtest --preset io500-easy -n 3"])
def test_io500_presets_claim_no_score(tmp_path, words):
    assert "no official score" in bench(words, "--dir", tmp_path).stdout


def test_mdtest_moves_a_stride_further_in_each_phase(tmp_path):
    calls = trace("mdtest -F -u -n 1 -w 10 -e 10 -y -N 1", tmp_path, ranks=2)[0]
    mine, theirs = "mdtest_tree.1.0/file.mdtest.0.0", "mdtest_tree.0.0/file.mdtest.1.0"
    assert [(call.name, call.path.replace("test-dir.0-0/", "")) for call in calls if "tree" in call.path] == [
        ("mkdir", "mdtest_tree.0.0"),
        *((name, mine) for name in ("openat", "lseek", "write", "fsync", "close")),
        ("newfstatat", theirs),
        *((name, mine) for name in ("openat", "lseek", "read", "close")),
        ("unlink", theirs),
        ("rmdir", "mdtest_tree.0.0")]


def test_mdtest_phases_can_be_separate_runs(tmp_path):
    tree = "mdtest -V 1 -F -z 2 -b 2 -L -I 1 -w 5 -e 5"
    bench(tree, "-C", "-d", tmp_path)
    assert sizes(tmp_path) == {
        f"test-dir.0-0/mdtest_tree.0/mdtest_tree.{(leaf - 1) // 2}/mdtest_tree.{leaf}/file.mdtest.0.{leaf}": 5
        for leaf in range(3, 7)}
    assert list(phases(result(tree, tmp_path, "-T", "-R", "-E"))) == ["file stat", "file read"]
    bench(tree, "-r", "-d", tmp_path)
    assert not list(tmp_path.iterdir())


def test_mdtest_later_phases_use_the_count_reached(tmp_path):
    report = result("mdtest -n 100000000 -W 20ms -N 1", tmp_path, ranks=2)
    for kind in "dir", "file":
        (count,) = {phase["operations"] for name, phase in phases(report).items() if name.startswith(kind)}
        assert count % 2 == 0 and 0 < count < 1000000
    assert report["cut_short"] and not list(tmp_path.iterdir())
