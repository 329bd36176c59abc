"""The applications' names, sizes and calls. The figures come from traces of the real programs."""

import os
import re
import struct
from pathlib import Path

import pytest

from harness.bench import bench, extents, flip, its_mpi, moved, only, phases, result, sizes, trace
from harness.host import run

ATHDF = "Blast.out2.00000.athdf"


def stdio_bytes(directory):
    return min(os.stat(directory).st_blksize, 8192)


def buffered(size, directory):
    whole, rest = divmod(size, stdio_bytes(directory))
    return [stdio_bytes(directory)] * whole + [rest]


def test_athdf_has_the_layout_of_a_real_file(tmp_path):
    bench("athena --preset blast --formats athdf --keep --write-only --dir", tmp_path, ranks=4)
    assert sizes(tmp_path) == {ATHDF: 1979456}
    header = run("h5dump", "-p", "-A", tmp_path / ATHDF).stdout
    form = r'(?:ATTRIBUTE|DATASET) "(\w+)" {\s+DATATYPE +(\w+).*?DATASPACE +(?:SIMPLE { \( (.*?) \)|SCALAR)'
    found = re.findall(form, header, re.S)
    expected = Path(__file__).with_name("athdf-objects.txt").read_text().splitlines()
    assert [" ".join(parts).strip() for parts in found] == [line for line in expected if not line.startswith("#")]
    for name, offset in ("prim", 13376), ("B", 1242176):
        assert re.search(rf'DATASET "{name}".*?OFFSET (\d+)', header, re.S)[1] == str(offset)
    assert '"rho", "press", "vel1", "vel2", "vel3", "Bcc1", "Bcc2", "Bcc3"' in header


def test_athena_calls(tmp_path):
    first, second = trace("athena --preset blast --keep", tmp_path, ranks=2)
    text, block = 6501, 521600
    start = text + 124 + 40 * 15

    assert moved(first, "pwrite", "00000.rst") == [text, 4, 4, 88, 8, 8, 4, 8, 40 * 7] + [block] * 7
    assert extents(second, "pwrite", "00000.rst") == [(text + 124 + 40 * 7, 40 * 8)] + [
        (start + g * block, block) for g in range(7, 15)]
    assert moved(first, "pread", "00000.rst") == [4096, 4096, 124, 40 * 15] + [block] * 7
    assert moved(second, "unlink", "00000.rst") == [-1]

    assert moved(second, "pwrite", ATHDF)[:8] == [4 * 8, 24 * 8] + [4 * 17 * 8] * 3 + [4 * 16 * 8] * 3
    if its_mpi().name == "mpich":
        names = [call.name for call in only(first, "pwrite fcntl pread", ATHDF)]
        assert names[:22] == ["pwrite"] * 2 + ["fcntl", "pwrite", "fcntl"] * 6 + ["pwrite"] * 2
        assert extents(first, "pwrite", ATHDF)[8:10] == [(13376, 1228800), (1242176, 737280)]
        assert extents(first, "pwrite", ATHDF)[-1] == (0, 96)

    assert moved(second, "write", "Blast.block14.out3.00000.vtk") == buffered(350 + 12 * 17 + 32 * 16 ** 3, tmp_path)
    assert moved(first, "write", "Blast.hst") == [170] and "O_APPEND" in only(first, "openat", "hst")[0].arguments
    assert set(moved(first, "write", "xdmf")[:-1]) == {8192}
    assert not only(first + second, "fsync")


def test_athena_reference(tmp_path):
    bench("athena --preset reference --keep --dir", tmp_path)
    found = sizes(tmp_path)
    assert 32 * 64 ** 3 < found.pop(ATHDF) < 32 * 64 ** 3 + 12000
    assert found == {"Blast.block0.out3.00000.vtk": 8389738, "Blast.00000.rst": 6625 + 40 + 20234624}


@pytest.mark.parametrize("formats", ["rst", "athdf"])
def test_athena_restarts_on_other_ranks(tmp_path, formats):
    words = f"athena --block-size 4 --formats {formats}"
    written = result(words, tmp_path, "--keep", "--restart-ranks", 1, ranks=2)
    for ranks in 1, 3:
        again = result(words, tmp_path, "--read-only", ranks=ranks)
        assert again["parameters"]["blocks"] == 8 and again["checked_bytes"] == written["checked_bytes"] > 16000


def test_athena_goes_on_from_a_restart_file(tmp_path):
    words = "athena --block-size 4 --blocks 3 --formats rst,vtk,hst --outputs 3 --keep"
    bench(words, "--dir", tmp_path)
    whole = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "Blast.00002.rst").write_text("torn")
    bench(words, "--dir", tmp_path, "--restart", 2)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == whole
    flip(tmp_path / "Blast.00001.rst", 9000)
    assert "wrong data" in bench(words, "--dir", tmp_path, "--restart", 2, "--write-only", status=1).stderr


def test_nicam_rewrites_the_header_for_every_record(tmp_path):
    calls = trace("nicam --preset gl5 --outputs 2 --keep", tmp_path, ranks=2)[1]
    found = sizes(tmp_path / "d")
    assert found["restart00001.pe000001"] == 13597756
    assert found["history.pe000001"] == 368 + 10 * (404 + 924800) + 10 * (404 + 23120)
    assert found["boundary_GL05RL00.pe000001"] == 368 + 9 * (404 + 8 * 1156 * 5)

    tail = 1942080 % stdio_bytes(tmp_path)
    assert moved(calls, "write", "restart") == [368] + [368, 404, 1942080 - tail, tail] * 7
    assert moved(calls, "lseek", "restart")[:6] == [0, 368, 772, 0, 1942852, 1943256]
    assert [call.arguments[:6] for call in only(calls, "openat", "history")] == ["O_WRON", "O_RDON"]
    assert only(calls, "openat", "nhm_driver.cnf")[-1].arguments == "O_RDWR"

    data = (tmp_path / "d/restart00001.pe000001").read_bytes()
    assert struct.unpack(">12i", data[320:368]) == (0, 2, 0, 5, 0, 5, 5, 6, 7, 8, 9, 7)
    assert data[368:372] == b"pre\0" and struct.unpack(">q3i", data[736:756]) == (1942080, 1, 42, 1)


def test_r2d2_files_of_each_rank(tmp_path):
    calls = trace("r2d2 --cells 32,16,16 --outputs 3 --keep", tmp_path, ranks=2)[1]
    checkpoint, mine = 72 * 36 * 20 * 20, "qq/00000/00000001/qq.dac."
    assert {name: size for name, size in sizes(tmp_path / "d").items() if mine in name} == {
        **{f"data/{mine}{label}.00000001": checkpoint for label in ("e", "o", "00000000")},
        **{f"data/remap/{mine}{number:08}.00000001": 48 * 32 * 16 * 16 for number in range(3)}}
    assert moved(calls, "write", "dac.e.") == ([131040] * 7 + [checkpoint % 131040]) * 2
    assert [call.arguments for call in only(calls, "openat", "dac.e.")][:2] == ["O_RDWR|O_CREAT, 0664"] * 2


def test_r2d2_remap_gives_remainders_to_the_first_and_nothing_to_the_last(tmp_path):
    bench("r2d2 --cells 17,5,2 --grid 3,1,1 --keep --dir", tmp_path, ranks=3)
    assert [size for _, size in sorted(sizes(tmp_path / "data/remap").items())] == [48 * 26 * 5 * 2, 48 * 25 * 5 * 2]


@pytest.mark.parametrize("options", ["--grid 2,1,1", "--grid 1,1,2 --independent"])
def test_r2d2_shared_file_does_not_depend_on_the_grid(tmp_path, options):
    cells = "4,6,10" if "2,1,1" in options else "8,6,5"
    bench("r2d2 --shared --no-remap --keep --cells 8,6,10 --dir", tmp_path / "one")
    bench(f"r2d2 --shared --no-remap --keep --cells {cells} {options} --dir", tmp_path / "two", ranks=2)
    one, two = ((tmp_path / name / "data/qq/qq.dac.e").read_bytes() for name in ("one", "two"))
    assert one == two and len(one) == 72 * 12 * 10 * 14


def test_argot_calls(tmp_path):
    both = trace("argot --cells 16 --grid 1,1,2 --outputs 2", tmp_path, ranks=2)
    name = "argot-01/argot-01_000_000_001"
    assert moved(both[1], "write", name) == buffered(808 + 52 * 16 * 16 * 8, tmp_path)
    assert [call.arguments.split(",")[0] for call in only(both[1], "openat", name)] == [
        "O_WRONLY|O_CREAT|O_TRUNC", "O_RDONLY", "O_RDONLY", "O_RDONLY"]
    assert sorted(moved(both[0] + both[1], "mkdir", "argot-01")) == [-1, 0]


def test_argot_default_share_and_result(tmp_path):
    report = result("argot --cells 64 --keep", tmp_path)
    assert sizes(tmp_path)["argot-00/argot-00_000_000_000"] == 13632296
    seconds = phases(report)["write"]["seconds"]["median"]
    assert report["metrics"]["argot_gb_per_second"]["median"] == pytest.approx(13632296 / seconds / 1e9)


def test_argot_single_rewrites_its_dump(tmp_path):
    (calls,) = trace("argot --single --cells 4 --outputs 2 --keep", tmp_path)
    assert [call.path for call in only(calls, "openat") if "O_TRUNC" in call.arguments] == [
        *["dmp0"] * 5, "output00", *["dmp0"] * 5, "output01"]
    assert set(sizes(tmp_path / "d").values()) == {808 + 48 * 64}


@pytest.mark.parametrize("files, per_file", [(21, 1), (3, 7)])
def test_dl_reads_every_sample_once_an_epoch_in_a_new_order(tmp_path, files, per_file):
    both = trace(f"dl --files {files} --samples-per-file {per_file} --sample-size 100 --batch 4", tmp_path, ranks=2)
    reads = [[(call.path, call.arguments) for call in only(calls, "pread")] for calls in both]
    first, second = reads[0][:11] + reads[1][:10], reads[0][11:] + reads[1][10:]
    assert len(set(first)) == 21 and sorted(first) == sorted(second) and first != second


def test_dl_compute_time_is_no_stall(tmp_path):
    report = result("dl --files 8 --sample-size 1k --batch 2 --epochs 2 --compute 10ms", tmp_path)
    seconds = sum(phases(report)[name]["seconds"]["median"] for name in ("first epoch", "later epochs"))
    stalled = report["metrics"]["stalled_seconds"]["median"]
    assert 0 < stalled <= seconds - 8 * 0.01
    assert report["metrics"]["stalled_share"]["median"] == pytest.approx(stalled / seconds)


def test_dl_sequential_gives_each_rank_whole_files_in_order(tmp_path):
    both = trace("dl --files 5 --samples-per-file 3 --sample-size 100 --batch 2 --sequential --epochs 1", tmp_path, 2)
    assert [extents(calls, "pread") for calls in both] == [[(0, 100), (100, 100), (200, 100)] * n for n in (3, 2)]
    assert len({call.path for calls in both for call in only(calls, "pread")}) == 5


@pytest.mark.parametrize("more", ["", "--readers 3", "--readers 3 --sequential", "--readers 64"])
def test_dl_reads_and_checks_files_of_unequal_sizes(tmp_path, more):
    words = f"dl --files 41 --samples-per-file 3 --sample-size 1000 --size-spread 900 --batch 4 --keep {more}"
    report, lengths = result(words, tmp_path, ranks=2), sizes(tmp_path).values()
    assert 300 <= min(lengths) < 1500 and 4500 < max(lengths) <= 5700
    assert [phase["bytes"] for phase in report["phases"]] == [sum(lengths)] * 3
    assert report["checked_bytes"] == 2 * sum(lengths) and "accelerator_utilisation" not in report["metrics"]
    flip(tmp_path / "train/000000/0000000040.dat", 299)
    assert "40.dat at offset 299" in bench(words, "--dir", tmp_path, "--read-only", ranks=2, status=1).stderr


def test_dl_utilisation_leaves_out_only_the_wait_for_the_first_batch(tmp_path):
    def metrics(files):
        report = result(f"dl --files {files} --sample-size 1k --batch 2 --epochs 1 --compute 1ms", tmp_path)
        return {name: value["median"] for name, value in report["metrics"].items()}

    one_batch = metrics(2)
    assert one_batch["stalled_share"] > 0 and one_batch["accelerator_utilisation"] == 1
    assert 0 < metrics(20)["accelerator_utilisation"] < 1


@pytest.mark.parametrize("preset, shape", [("unet3d", (1, 146600628, 7, 4, 0.323)),
                                           ("resnet50", (1251, 114660, 400, 8, 0.224)),
                                           ("cosmoflow", (1, 2828486, 1, 4, 0.0035))])
def test_mlperf_presets_have_its_shapes_and_claim_no_score(tmp_path, preset, shape):
    report = result(f"dl --preset {preset} --files 1 --epochs 1", tmp_path)
    names = "samples-per-file", "sample-size", "batch", "readers", "compute"
    assert tuple(report["parameters"][name] for name in names) == shape
    assert "no official score" in report["preset_note"]
    assert 0 < report["metrics"]["accelerator_utilisation"]["median"] <= 1
