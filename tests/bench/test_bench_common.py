"""What holds for every workload: data is checked, results are honest, and only its own files are touched."""

import lzma
import os
import re
import time

import pytest

from harness.bench import STAGEBENCH, TINY, bench, flip, only, phases, result, sizes, trace
from harness.host import run

CORRUPTIONS = [
    ("ior", "", "testFile", 40001),
    ("ior", "-F -z -a MPIIO", "testFile.00000001", 32767),
    ("ior", "-a HDF5 -c", "testFile", 50003),
    ("mdtest", "", "test-dir.0-0/mdtest_tree.0/file.mdtest.1.2", 3900),
    ("athena", "", "Blast.out2.00000.athdf", -5),
    ("athena", "", "Blast.out2.00000.athdf", 2313),  # Levels, which HDF5 converts
    ("athena", "", "Blast.00000.rst", 6630),
    ("athena", "", "Blast.final.rst", -1),
    ("athena", "", "Blast.block2.out3.00000.vtk", 1000),
    ("athena", "", "Blast.hst", 169),
    ("nicam", "", "restart00000.pe000001", 9000),
    ("nicam", "", "history.pe000000", 367),  # the count of records
    ("r2d2", "", "data/remap/qq/00000/00000001/qq.dac.00000000.00000001", 77),
    ("r2d2", "--shared", "data/qq/qq.dac.e", 100001),
    ("argot", "", "argot-00/argot-00_001_000_000", 4099),
    ("dl", "", "train/000000/0000000003.dat", 7001),
]


@pytest.mark.parametrize("workload, options, name, offset", CORRUPTIONS)
def test_one_wrong_bit_is_found(tmp_path, workload, options, name, offset):
    words = f"{TINY[workload]} {options}"
    bench(words, "--dir", tmp_path, "--keep", ranks=2)
    offset %= (tmp_path / name).stat().st_size
    flip(tmp_path / name, offset)
    done = bench(words, "--dir", tmp_path, "--read-only", ranks=2, status=1)
    assert f"wrong data in {tmp_path / name} at offset {offset}:" in done.stderr
    assert "correct" not in done.stdout


@pytest.mark.parametrize("workload", TINY)
def test_kept_files_pass_a_later_check_and_do_not_compress(tmp_path, workload):
    bench(TINY[workload], "--dir", tmp_path, "--keep", "--repeat", 2)
    kept = sizes(tmp_path)
    report = result(TINY[workload], tmp_path, "--read-only")
    assert report["checked_bytes"] > 10000
    assert sizes(tmp_path) == kept
    # Real headers do compress; whatever is data must not, even against the other files.
    data = b"".join((tmp_path / name).read_bytes() for name in kept if not re.search(r"athdf$|\.pe0", name))
    assert len(lzma.compress(data)) > len(data) > 0


@pytest.mark.parametrize("workload", TINY)
def test_only_its_own_files_are_removed(tmp_path, workload):
    for name in "data", "train", "argot-00", "test-dir.0-0":
        (tmp_path / name).mkdir()
    (tmp_path / "data/mine").write_text("results")
    before = sorted(tmp_path.rglob("*"))
    report = result(TINY[workload], tmp_path, "--shift", "--nodes", 2, "--repeat", 2, ranks=2)
    assert sorted(tmp_path.rglob("*")) == before
    assert (report["ranks"], report["nodes"], report["flushed"]) == (2, 2, False)
    assert report["read_cache"] == ("same-node" if workload in ("athena", "dl") else "other-node")


@pytest.mark.parametrize("workload", TINY)
def test_files_with_its_names_are_not_replaced_unasked(tmp_path, workload):
    bench(TINY[workload], "--dir", tmp_path, "--keep")
    names = sizes(tmp_path)
    for name in names:
        (tmp_path / name).write_text("a week's results")
    assert "--overwrite" in bench(TINY[workload], "--dir", tmp_path, status=1).stderr
    assert {(tmp_path / name).read_text() for name in names} == {"a week's results"}
    bench(TINY[workload], "--dir", tmp_path, "--overwrite")
    assert sizes(tmp_path) == {}


@pytest.mark.parametrize("workload", TINY)
def test_fsync_reaches_every_file(tmp_path, workload):
    (calls,) = trace(f"{TINY[workload]} --fsync --keep", tmp_path)
    # HDF5 writes its superblock, of 96 bytes, once more when it closes a flushed file.
    last = {call.path: call.name for call in only(calls, "write pwrite fsync") if call.result != 96}
    assert set(last) == set(sizes(tmp_path / "d"))
    assert set(last.values()) == {"fsync"}


def test_the_data_is_the_same_in_every_release(tmp_path):
    bench("ior -b 8k -t 8k -w -k --dir", tmp_path)
    assert (tmp_path / "testFile").read_bytes()[4090:4102].hex() == "0729d7db9c3574ba81d218e7"


def test_data_from_another_step_or_seed_is_wrong(tmp_path):
    bench(TINY["r2d2"], "--dir", tmp_path, "--keep")
    assert "wrong data" in bench(TINY["r2d2"], "--dir", tmp_path, "--read-only", "--seed", 1, status=1).stderr
    first = next(tmp_path.rglob("qq.dac.e.*")).read_bytes()
    bench(TINY["r2d2"], "--dir", tmp_path, "--keep", "--overwrite", "--outputs", 3)
    third = next(tmp_path.rglob("qq.dac.e.*")).read_bytes()
    assert len(first) == len(third) and sum(a == b for a, b in zip(first, third)) < len(first) / 4


@pytest.mark.parametrize("workload, name", [("ior", "testFile"), ("argot", "argot-00/argot-00_000_000_000")])
def test_a_short_file_is_found(tmp_path, workload, name):
    bench(TINY[workload], "--dir", tmp_path, "--keep")
    os.truncate(tmp_path / name, 5000)
    done = bench(TINY[workload], "--dir", tmp_path, "--read-only", status=1)
    assert f"{name} ends early: there is no data at offset 5000" in done.stderr


@pytest.mark.parametrize("api", ["POSIX", "MPIIO", "HDF5"])
def test_an_error_on_one_rank_stops_all(tmp_path, api):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").mkdir()
    bench(f"ior -a {api} -F -w -k --dir", tmp_path / "{rank}", ranks=2)
    (tmp_path / "1/testFile.00000001").unlink()
    done = bench(f"ior -a {api} -F -r --dir", tmp_path / "{rank}", ranks=2, status=1)
    assert re.search(r"rank 1 on .*cannot open .*/1/testFile.00000001", done.stderr)


@pytest.mark.parametrize("call, error, cause", [("write", "ENOSPC", "No space"), ("fsync", "EDQUOT", "quota"),
                                                ("close", "EIO", "Input/output")])
@pytest.mark.parametrize("workload, name", [("ior", "testFile"), ("nicam", "history.pe000000")])
def test_a_failed_call_fails_the_run(tmp_path, workload, name, call, error, cause):
    inject = ["strace", "-o", "/dev/null", "-P", tmp_path / name, "-e", f"inject={call}:error={error}"]
    done = bench(TINY[workload], "--dir", tmp_path, "--fsync", prefix=inject, status=1)
    assert cause in done.stderr and name in done.stderr and not done.stdout


def test_time_is_the_slowest_ranks_and_includes_close(tmp_path):
    second = tmp_path / "testFile.00000001"
    slow_close = ["strace", "-o", "/dev/null", "-P", second, "-e", "inject=close:delay_exit=200ms"]
    report = result("ior -F -w", tmp_path, ranks=2, prefix=slow_close)
    assert phases(report)["write"]["seconds"]["min"] >= 0.2


def test_json_describes_the_run(tmp_path):
    directory = tmp_path / os.fsdecode(b'a "b"\\\n\xc3\xa9\xff')
    report = result("ior -b 1.5M -t=512k -i 3 -e", directory)
    assert report["parameters"]["dir"] == str(tmp_path / 'a "b"\\\n\u00e9\ufffd')
    assert report["parameters"]["block-size"] == 1572864 and report["flushed"]
    assert report["hosts"] == [os.uname().nodename]
    assert report["file_system"]["type"] == run("findmnt", "-no", "FSTYPE", "-T", tmp_path).stdout.split()[-1]
    assert "MPI" in report["libraries"]["mpi"] and report["libraries"]["hdf5"][0].isdigit()
    write = phases(report)["write"]
    rates = sorted(1.5 / sample["seconds"] for sample in write["samples"])
    assert [write["rate"][key] for key in ("min", "median", "max")] == pytest.approx(rates)
    assert report["checked_bytes"] == 3 * 1572864
    assert not directory.exists()


def test_ranks_use_their_nodes_directories_and_read_on_another(tmp_path):
    for node in "01":
        (tmp_path / node).symlink_to(".")
    script = 'exec strace -e trace=openat -o "$0.${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" "$@"'
    bench("ior -F -C --nodes 2 --dir", tmp_path / "{node}", ranks=4, prefix=["sh", "-c", script, tmp_path / "trace"])
    traces = [(tmp_path / f"trace.{rank}").read_text() for rank in range(4)]
    reads = [re.search(r'/(\d)/testFile\.(\d+)", O_RDONLY', text) for text in traces]
    assert [int(read[1]) for read in reads] == [0, 1, 0, 1]
    assert [int(read[2]) for read in reads] == [1, 0, 3, 2]


@pytest.mark.parametrize("workload", ["athena", "nicam", "r2d2", "argot"])
def test_commands_run_after_each_output_and_count_as_lost_time(tmp_path, workload):
    directory, started = tmp_path / "$(false) d", time.monotonic()
    after = 'echo "$STAGEBENCH_OUTPUT $STAGEBENCH_DIR" | tee -a log; sleep 0.02'
    report = result(TINY[workload], directory, "--outputs", 2, "--compute", "50ms", "--after", after,
                    "--finish", 'test -d "$STAGEBENCH_DIR" && echo end >>log', cwd=tmp_path)
    assert time.monotonic() - started > 0.14
    assert (tmp_path / "log").read_text() == f"0 {directory}\n1 {directory}\nend\n"
    lost = report["metrics"]["output_seconds"]["median"]
    assert lost > phases(report)["after command"]["seconds"]["median"] >= 0.04
    assert report["metrics"]["io_share"]["median"] == pytest.approx(lost / (lost + 0.1))


def test_a_failed_command_fails_the_run(tmp_path):
    assert "status 7" in bench(TINY["argot"], "--dir", tmp_path, "--after", "exit 7", status=1).stderr


@pytest.mark.parametrize("words, message", [
    ("iro", "no workload 'iro'"),
    ("ior -b 1x", "'1x' is not a size"),
    ("ior -b -1", "'-1' is not a size"),
    ("ior -t 0", "between 1 and"),
    ("ior -b 1e3", "not a size"),
    ("ior -b 0.3k", "whole number of bytes"),
    ("ior -b 99999999999999999999999", "between 1 and"),
    ("ior -b 1p -s 100000", "more than a file can hold"),
    ("ior -b 5k -t 2k", "multiple of the transfer size"),
    ("ior -a NCMPI", "POSIX|MPIIO|HDF5"),
    ("ior -c", "-c needs"),
    ("ior -B -b 100 -t 100", "multiple of 512"),
    ("ior -O lustreStripeCount=4", "cannot do lustreStripeCount=4"),
    ("ior -q", "no option -q"),
    ("ior -i", "needs a value"),
    ("ior stray", "not an option"),
    ("ior --preset hard", "no preset 'hard'"),
    ("ior --dir m{node}", "needs --nodes"),
    ("ior --dir a:b -a MPIIO", "colon"),
    ("mdtest -w 1 -e 2", "reads more than"),
    ("mdtest -z 9 -b 100", "more than 100000000 directories"),
    ("athena --mesh 40 --block-size 16", "no multiple of"),
    ("athena --preset blast --blocks 14", "plus 7"),
    ("athena --formats rst,png", "a list"),
    ("athena --id ../x", "no '/'"),
    ("athena --block-size 256 --blocks 1000000", "memory"),
    ("athena --compute 5x", "not a time"),
    ("nicam --glevel 2 --rlevel 3", "must not exceed"),
    ("r2d2 --grid 2,1,1", "needs 2 ranks"),
    ("r2d2 --cells 8,8", "or three"),
    ("r2d2 --cells 8", "at least 24 cells"),
    ("dl --preset unet3d --sample-size 1m", "must be less than --sample-size"),
    ("dl --touch-memory 2t", "between 0 and"),
    ("dl --read-only --write-only", "nothing to do"),
])
def test_wrong_words_are_refused_before_any_io(tmp_path, words, message):
    workload, *rest = words.split()
    done = bench(workload, "--dir", "new", *rest, cwd=tmp_path, status=2)
    assert message in done.stderr and not done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words, message", [("nicam", "regions"), ("argot", "cannot share 128 cells"),
                                            ("athena --blocks 2", "a block each"),
                                            ("dl --sequential --files 2 --samples-per-file 9", "a file each")])
def test_an_impossible_decomposition_is_refused_once(tmp_path, words, message):
    assert bench(words, "--dir", tmp_path / "new", ranks=3, status=2).stderr.count(message) == 1
    assert not list(tmp_path.iterdir())


def test_a_missing_parent_is_an_error(tmp_path):
    assert "No such file" in bench("ior --dir", tmp_path / "not/mounted", status=1).stderr


def test_help_and_version():
    overview = run(STAGEBENCH, "--help").stdout
    for workload in TINY:
        assert f"\n  {workload} " in overview
        assert f"stagebench {workload} --dir" in run(STAGEBENCH, workload, "--help").stdout
    assert re.match(r"stagebench \d+\.\d+\.\d+\n", run(STAGEBENCH, "--version").stdout)


def test_touched_memory_is_free_again_before_each_repeat_writes(tmp_path):
    tracing = ["strace", "-o", tmp_path / "trace", "-y", "-e", "trace=munmap,write"]
    bench("ior -w -b 4k -t 4k -i 2 --touch-memory 12345k --dir", tmp_path / "d", prefix=tracing)
    calls = [line.partition("(")[0] for line in (tmp_path / "trace").read_text().splitlines()
             if f", {12345 << 10})" in line or "/testFile>" in line]
    assert calls == ["munmap", "write"] * 2
