"""Ordinary heavy users of a file system, and StageFS as installed."""

import json
import os

import pytest

from harness.files import assert_everywhere, noise
from harness.host import BUILD, HERE, SOURCE, Host, run


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_this_repository_is_cloned_on_one_node_built_on_another_and_run_on_a_third(start_job, data_path):
    if not (SOURCE / ".git").exists():
        pytest.skip("these sources are not a git repository")
    first, second, third = (mount / "stagefs" for mount in start_job(3, *data_path).mounts)
    run("git", "clone", "--quiet", SOURCE, first)
    run("meson", "setup", "--buildtype=plain", "-Dbench=disabled", "-Dtests=disabled", "build", cwd=second)
    run("ninja", "-C", "build", "tools/stagectl", cwd=second)
    assert "stagectl" in run(third / "build/tools/stagectl", "--version").stdout
    assert "no work to do" in run("ninja", "-C", "build", "tools/stagectl", cwd=second).stdout
    run("git", "fsck", "--strict", cwd=third)
    assert run("git", "status", "--porcelain", cwd=third).stdout == ""


FIO_PATTERNS = {
    "sequential": ["--rw=write", "--bs=1m", "--size=16m", "--ioengine=psync"],
    "random": ["--rw=randwrite", "--bsrange=512-128k", "--size=6m", "--ioengine=psync"],
    "direct-aio": ["--rw=randwrite", "--bs=64k", "--size=6m", "--ioengine=libaio", "--iodepth=8", "--direct=1"],
    "mapped": ["--rw=randwrite", "--bs=16k", "--size=4m", "--ioengine=mmap"],
}


@pytest.mark.slow
def test_fio_verifies_on_one_node_what_it_wrote_on_another(dirs):
    def fio(directory, *options):
        jobs = [word for name, pattern in FIO_PATTERNS.items() for word in (f"--name={name}", *pattern)]
        done = run("fio", "--output-format=json", "--verify=crc32c", "--verify_state_save=0", "--verify_fatal=1",
                   *options, *jobs, cwd=directory)
        return json.loads(done.stdout)["jobs"]

    written = [job["write"]["io_bytes"] for job in fio(dirs[1], "--do_verify=0")]
    assert [job["read"]["io_bytes"] for job in fio(dirs[2], "--verify_only")] == written and all(written)


def test_an_installation_works_from_wherever_it_is_put(scratch, start_job):
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", scratch / "destdir")
    [binaries] = (scratch / "destdir").rglob("bin")
    binaries = binaries.parent.rename(scratch / "any prefix") / "bin"
    installed = Host()
    installed.programs = {name: binaries / name for name, built in HERE.programs.items() if built.exists()}
    for name, program in installed.programs.items():
        assert name in run(program, "--version").stdout
        assert "--" in run(program, "--help").stdout

    job = start_job(2, host=installed)
    assert [os.readlink(f"/proc/{pid}/exe") for pid in job.pids] == [str(binaries / "stagefsd")] * 2
    (scratch / "input").write_bytes(noise(100000))
    job.stagectl("in", scratch / "input", job.mounts[0] / "f")
    assert_everywhere(job.mounts, "f", noise(100000))
