"""ior and mdtest make the calls that IOR and mdtest make for the same options."""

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
    tree = "mdtest -F -z 2 -b 2 -L -I 1 -w 5 -e 5"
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
