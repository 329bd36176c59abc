"""Known workloads on real jobs give exact counts."""

import os
import signal
import sys

import pytest

from harness.host import HERE, stagectl
from harness.report import KIB, MIB, ids, report_of, write


def counts(node, way, path="daemon"):
    return [node["io"][way][path][key] for key in ("bytes", "local_bytes", "remote_bytes")]


def test_calls_bytes_sizes_and_files(start_job):
    job = start_job(3, "--no-passthrough", "--layout", "local")
    a, b, c = job.mounts
    (a / "run").mkdir()
    (b / "run/deep").mkdir()
    write(a / "run/deep/old", MIB // 2, 6)
    write(b / "run/deep/old", 100, 7)
    os.rename(c / "run/deep/old", c / "run/deep/new")
    with open(c / "run/deep/new", "r+b", buffering=0) as file:
        assert len(os.pread(file.fileno(), 8 * KIB, 2 * MIB)) == 8 * KIB
        assert os.pread(file.fileno(), 8 * KIB, 3 * MIB) == b""
    write(a / "log", 10, 3, flags=os.O_APPEND)
    write(c / "log", 10, 2, flags=os.O_APPEND)
    with open(a / "log", "rb") as file:
        os.fsync(file.fileno())

    report = report_of(job)
    nodes, total = report["nodes"], report["total"]
    assert [counts(node, "write") for node in nodes] == [[3 * MIB + 30, 3 * MIB + 30, 0], [700, 0, 700], [20, 0, 20]]
    assert [counts(node, "read") for node in nodes] == [[0, 0, 0], [0, 0, 0], [8 * KIB, 0, 8 * KIB]]
    assert [node["served_bytes"] for node in nodes] == [700 + 8 * KIB, 0, 0]
    sizes = {way: {i: n for i, n in enumerate(total["io"][way]["daemon"]["sizes"]) if n} for way in ("write", "read")}
    assert sizes == {"write": {4: 5, 7: 7, 20: 6}, "read": {0: 1, 14: 1}}
    calls = {name: kind["calls"] for name, kind in total["io"]["metadata"].items()}
    assert [calls[name] for name in ("rename", "fsync", "close", "remove")] == [1, 1, 6, 0]
    assert calls["open"] + calls["create"] == 8 and total["calls"] == 20 + sum(calls.values())
    for node in (*nodes, total):
        assert 0 < node["ns"] < 3 * report["elapsed_ns"]
        assert [sum(node["timeline"][key]) for key in ("write_bytes", "read_bytes", "calls")] == [
            node["write_bytes"], node["read_bytes"], node["calls"]]
    assert [[file[key] for key in ("path", "write_bytes", "read_bytes", "calls", "opens", "nodes")]
            for file in report["files"]] == [["/run/deep/new", 3 * MIB + 700, 8 * KIB, 15, 3, 3],
                                             ["/log", 50, 0, 5, 3, 2]]
    assert report["imbalance"]["read_bytes"] == {"node": 2, "most": 8 * KIB, "mean": 8 * KIB // 3, "ratio": 3}
    assert (report["advice"], ids(report["unseen"])) == ([], ["kernel"])


def test_a_shared_file_that_is_no_nodes_busiest_and_removed_files(start_job):
    job = start_job(2, "--no-passthrough", "--layout", "stripe")
    a, b = job.mounts
    (a / "scratch").mkdir()
    write(a / "scratch/striped", MIB // 2, 8)
    for i in range(25):
        write(b / f"own{i}", 64 * KIB, 1)
    write(b / "scratch/striped", 1, 1)
    job.stagectl("status", a)
    os.unlink(b / "scratch/striped")
    os.rmdir(b / "scratch")
    job.stagectl("status", a)
    report = report_of(job)
    assert counts(report["nodes"][0], "write") == [4 * MIB, 2 * MIB, 2 * MIB]
    assert len(report["files"]) == 20
    assert [report["files"][0][key] for key in ("path", "removed", "write_bytes", "nodes")] == [
        "/scratch/striped", True, 4 * MIB + 1, 2]


def test_transfers_count_apart_from_the_application(start_job, scratch):
    job = start_job(2, "--no-passthrough")
    (scratch / "src").mkdir()
    for name, size in ("small", 1000), ("large", 3 * MIB):
        (scratch / "src" / name).write_bytes(b"x" * size)
    stagectl("in", scratch / "src", job.mounts[0] / "case")
    stagectl("in", "--dry-run", scratch / "src", job.mounts[0] / "other")
    stagectl("out", job.mounts[0] / "case", scratch / "dst")
    report = report_of(job)
    size = 3 * MIB + 1000
    assert [counts(report["total"], way, "staging")[0] for way in ("write", "read")] == [size, size]
    assert report["total"]["write_bytes"] == report["total"]["read_bytes"] == 0
    assert sum(report["total"]["timeline"]["staged_bytes"]) == 2 * size
    transfers = report["transfers"]
    assert [transfers[key] for key in ("count", "unfinished", "files", "bytes")] == [2, 0, 4, 2 * size]
    assert [(row["direction"], row["state"]) for row in transfers["latest"]] == [("in", "done"), ("out", "done")]


@pytest.mark.root("for FUSE passthrough")
def test_passthrough_is_owned_up_to(start_job):
    job = start_job(1)
    if job.status()["nodes"][0]["data_path"] != "passthrough":
        pytest.skip("this kernel has no passthrough")
    write(job.mounts[0] / "f", KIB, 10)
    report = report_of(job)
    assert (report["total"]["write_bytes"], report["total"]["passthrough_opens"]) == (10 * KIB, 1)
    assert [(file["path"], file["write_bytes"], file["passthrough_opens"]) for file in report["files"]] == [
        ("/f", 10 * KIB, 1)]
    assert "1 of 1 open used passthrough" in job.stagectl("report", job.mounts[0]).stdout
    with open(job.mounts[0] / "f", "wb", buffering=0) as file:
        file.write(bytes(8 * KIB))
        assert report_of(job)["total"]["write_bytes"] == 18 * KIB, "an open file counts too"
        with open(job.mounts[0] / "f", "ab") as appender:
            appender.write(bytes(4 * KIB))
    assert report_of(job)["total"]["write_bytes"] == 22 * KIB


def test_small_writes_get_advice_and_preload_is_counted(start_job):
    job = start_job(1, "--no-passthrough")
    write(job.mounts[0] / "small", 8 * KIB - 1, 1023)
    write(job.mounts[0] / "large", 8 * KIB, 77)
    assert "93% of writes are under 8 KiB: use 'stagectl exec'" in job.stagectl("report", job.mounts[0]).stdout
    job.stagectl("exec", "dd", "if=/dev/zero", f"of={job.mounts[0]}/direct", "bs=4k", "count=2000")
    report = report_of(job)
    assert report["total"]["io"]["write"]["preload"]["calls"] > 1900 and "preload" not in ids(report["unseen"])
    [file] = [file for file in report["files"] if file["path"] == "/direct"]
    assert file["calls"] < 100 and 0 < file["granted_bytes"] == report["total"]["granted_bytes"]
    assert file["write_bytes"] == 2000 * 4 * KIB
    written = (8 * KIB - 1) * 1023 + 8 * KIB * 77 + 2000 * 4 * KIB
    assert report["total"]["write_bytes"] == sum(report["total"]["timeline"]["write_bytes"]) == written


WRITER = """
import os, sys
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
for at in range(3):
    os.pwrite(fd, bytes(1 << 20), 0)
os.pread(fd, 1 << 19, 0)
print(flush=True)
input()
"""


def test_preload_is_counted_while_a_file_is_open_and_after_a_kill(start_job, cleanup):
    job = start_job(1, "--no-passthrough")
    writer = cleanup.enter_context(HERE.start(HERE.programs["stagectl"], "exec", sys.executable, "-c", WRITER,
                                              job.mounts[0] / "f", stdin=-1, stdout=-1))
    cleanup.callback(writer.kill)
    writer.stdout.readline()
    for _ in range(2):
        io = report_of(job)["total"]["io"]
        ways = io["write"]["preload"], io["read"]["preload"]
        assert [(way["calls"], way["granted_bytes"]) for way in ways] == [(3, 3 * MIB), (1, MIB // 2)]
        assert all(way["grants"] for way in ways)
        writer.kill()
        writer.wait()


@pytest.mark.root("for an IPC namespace")
def test_preload_that_cannot_count_is_owned_up_to(start_job):
    job = start_job(1, "--no-passthrough")
    job.stagectl("exec", "unshare", "--ipc", "dd", "if=/dev/zero", f"of={job.mounts[0]}/f", "bs=1M", "count=3")
    report = report_of(job)
    assert (report["total"]["write_bytes"], "preload" in ids(report["unseen"])) == (0, True)
    assert (job.mounts[0] / "f").stat().st_size == 3 * MIB


def test_a_lost_node_leaves_a_report_of_the_rest(start_job):
    job = start_job(2, "--no-passthrough", "--layout", "local")
    write(job.mounts[0] / "here", 5, 1)
    write(job.mounts[1] / "there", 7, 1)
    os.kill(job.pids[1], signal.SIGKILL)
    report = report_of(job, status=1)
    assert [node["state"] for node in report["nodes"]] == ["up", "down"]
    assert (report["total"]["write_bytes"], ids(report["unseen"])[0]) == (5, "nodes-down")
    assert "node 1" in job.stagectl("report", job.mounts[0], status=1).stderr
    job.destroy()


def test_bad_words_and_files_that_cannot_be_written(start_job, scratch):
    stagectl("report", "a", "b", status=2)
    stagectl("report", "--html", "", status=2)
    stagectl("report", scratch, "--html", scratch / "page", status=1)
    assert not (scratch / "page").exists()
    job = start_job(1)
    for path in scratch / "no/such", "/dev/full":
        done = job.stagectl("report", job.mounts[0], "--html", path, status=1)
        assert f"cannot write the report to {path}" in done.stderr and "I/O of 1 node" in done.stdout


def test_what_was_staged_in_and_never_read_is_named(start_job, scratch):
    job = start_job(3)
    (scratch / "case").mkdir()
    for size, name in enumerate(["read", "read elsewhere", "unread", "removed", "overwritten"], 1):
        (scratch / "case" / name).write_bytes(bytes(size * MIB // 4))
    stagectl("in", scratch / "case", job.mounts[0] / "case")
    (job.mounts[1] / "case/read").read_bytes()
    (job.mounts[2] / "case/read elsewhere").read_bytes()
    (job.mounts[0] / "case/removed").unlink()
    (job.mounts[0] / "case/overwritten").write_text("new")
    stagectl("out", job.mounts[0], scratch / "out")
    assert report_of(job)["unread"] == {"files": 3, "bytes": 3 * MIB, "largest": [
        {"path": f"/case/{name}", "bytes": size * MIB // 4}
        for name, size in [("overwritten", 5), ("removed", 4), ("unread", 3)]]}
    text = stagectl("report", job.mounts[1]).stdout
    assert "Staged in and never read: 3 files" in text and "/case/unread" in text
