"""tools/demo and tools/setup."""

import glob
import os
import re
import shutil
import signal
import subprocess

import pytest

from harness import leftovers
from harness.bench import speed_rows
from harness.host import HERE, SOURCE, run, wait_until

DEMO, SETUP = SOURCE / "tools/demo", SOURCE / "tools/setup"


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_demo_compares_results_prints_the_readmes_rows_and_cleans_up(scratch, bench_mpi):
    output = run(DEMO, env={"TMPDIR": scratch, "ROUNDS": 1, **bench_mpi.environment}).stdout
    assert "The results are the same as on the raw disk." in output
    shown, published = speed_rows(output), speed_rows((SOURCE / "README.md").read_text().partition("## Limits")[0])
    assert len(shown) == 7 and [row[:2] for row in shown] == [row[:2] for row in published]
    assert all(row[2].endswith("/s") and float(row[3]) > 0 and float(row[4]) > 0 for row in shown)
    assert os.listdir(scratch) == []


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["node0", "node0/case1/output", "measure-speed-*/job/node1"])
def test_the_demo_cleans_up_after_ctrl_c(scratch, bench_mpi, moment):
    demo = HERE.start("env", "--default-signal=INT", DEMO, env={"TMPDIR": scratch, **bench_mpi.environment},
                      stdout=subprocess.DEVNULL, start_new_session=True)
    wait_until(lambda: any(glob.glob(f"{scratch}/stagefs-demo.*/{moment}")),
               "the demo has come that far", 60)
    os.killpg(demo.pid, signal.SIGINT)
    assert demo.wait() == 130
    assert not leftovers.mounts(scratch)
    assert not list(scratch.glob("stagefs-demo.*"))


@pytest.fixture
def bare_path(scratch):
    """A PATH with what a build needs, but for meson, and with no package manager."""
    for name in ("bash", "env", "cc", "ninja", "pkg-config", "fusermount3"):
        (scratch / name).symlink_to(shutil.which(name))
    return {"PATH": scratch}


def test_setup_names_what_is_missing_where_it_cannot_install(bare_path):
    message = run(SETUP, "build", status=1, env=bare_path).stderr
    assert re.findall(r"Debian's (\S+)\)", message) == ["meson"]


def test_setup_installs_only_what_is_missing_and_then_looks_again(bare_path, scratch):
    (scratch / "sudo").symlink_to(shutil.which("env"))
    (scratch / "apt-get").write_text(f'#!/bin/sh\necho "$*" >> {scratch}/calls\n')
    (scratch / "apt-get").chmod(0o755)
    assert "still missing" in run(SETUP, status=1, env=bare_path).stderr
    assert (scratch / "calls").read_text().endswith(" install -y --no-install-recommends meson\n")

    (scratch / "calls").unlink()
    (scratch / "meson").symlink_to(shutil.which("meson"))
    run(SETUP, env=bare_path)
    assert not (scratch / "calls").exists()


@pytest.mark.parametrize("script", ["demo", "setup", "check"])
def test_a_script_explains_itself_and_refuses_unknown_words(script):
    assert f"Usage: tools/{script}" in run(SOURCE / "tools" / script, "--help").stdout
    assert "'--what'" in run(SOURCE / "tools" / script, "--what", status=2).stderr
