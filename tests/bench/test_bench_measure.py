"""The scripts of bench/measure: what they do and print, and not how fast."""

import json
import os
import re
import sys
from xml.etree import ElementTree

import pytest

from harness import leftovers
from harness.bench import speed_rows
from harness.host import BUILD, SOURCE, run

SPEED, TRAINING = SOURCE / "bench/measure/speed", SOURCE / "bench/measure/training"

# Stands in for a Python with PyTorch. It notes what it reads and where. In each job it claims one second
# for a first reading and half a second for each later one. The raw disk always takes a quarter.
TRAINER = """#!{python}
import json, os, subprocess, sys
seen = set()
for line in sys.stdin:
    method, *arguments = json.loads(line)
    if method == "save":
        open(arguments[0], "w").write("weights")
        print(1, flush=True)
        continue
    paths = arguments[1] if method == "epoch" else arguments
    sizes = sorted({{len(open(path, "rb").read()) for path in paths}})
    top = paths[0].partition("/node1/")[0]
    stores = tuple(os.listdir(top + "/store")) if top != paths[0] else None
    workers = arguments[0] if method == "epoch" else 0
    print(json.dumps([method, workers, len(set(paths)), sizes, bool(stores)]), file=open("{log}", "a"))
    print(0.25 if not stores else 0.5 if stores in seen else 1, flush=True)
    seen.add(stores)
"""


def measure(script, scratch, *words, **options):
    work = scratch / "work"
    work.mkdir(exist_ok=True)
    done = run(sys.executable, script, "--build", BUILD, "--dir", work, *words, **options)
    assert not leftovers.mounts(scratch) and os.listdir(work) == []
    return done


def test_speed_writes_the_chosen_rows_as_a_table_and_a_chart(scratch):
    environment = scratch / "env"
    (environment / "bin").mkdir(parents=True)
    (environment / "bin/python").write_text(f'#!/bin/sh\necho "$0 ${{LD_PRELOAD##*/}}" >>{scratch}/imports\n')
    (environment / "bin/python").chmod(0o755)
    output = measure(SPEED, scratch, "import-backing", "import", "--rounds", 2, "--environment", environment,
                     "--table", scratch / "table", "--chart", scratch / "chart", env={"LD_PRELOAD": ""}).stdout
    assert (scratch / "table").read_text() == output and "Medians of 2 alternating rounds; 2 nodes" in output
    assert [row[1] for row in speed_rows(output)] == [
        "import numpy, scipy, h5py, pandas", "That import with --backing"]
    shown = [element.text for element in ElementTree.parse(scratch / "chart").iter()]
    assert all(cell in shown for row in speed_rows(output) for cell in row[1:])

    raw, plain, preloaded = "raw ", "node1 ", "node1 libstagefs-preload.so"
    calls = re.sub(r"/.*/(\w+)/env/bin/python", r"\1", (scratch / "imports").read_text()).splitlines()
    assert calls == [raw, plain, preloaded, raw, plain, preloaded, raw, preloaded, plain] * 2


@pytest.mark.slow
def test_speed_runs_the_ways_of_reading_that_the_demo_does_not(scratch):
    output = measure(SPEED, scratch, "map-neighbour", "second", "unpack",
                     "--rounds", 1, "--columns", "exec").stdout
    assert [float(row[3]) > 0 for row in speed_rows(output)] == [True] * 3


@pytest.mark.slow
def test_speed_measures_in_place(scratch):
    output = measure(SPEED, scratch, "second", "--rounds", 1, "--columns", "exec", "--in-place").stdout
    assert float(speed_rows(output)[0][3]) > 0 and ", in place." in output


def test_the_readers_refuse_to_time_a_short_read(scratch):
    (scratch / "whole").write_bytes(b"x" * 100)
    (scratch / "short").write_bytes(b"x" * 99)
    order = {"way": "files", "seconds": 0, "shares": [[f"{scratch}/whole"], [f"{scratch}/whole", f"{scratch}/short"]]}
    done = run(sys.executable, SPEED.with_name("readers.py"), input=json.dumps(order), status=1)
    assert "got 99 bytes in place of 100" in done.stderr and not done.stdout


def test_training_times_the_first_or_second_reading_of_a_new_job(scratch):
    python = scratch / "python"
    python.write_text(TRAINER.format(python=sys.executable, log=scratch / "log"))
    python.chmod(0o755)
    output = measure(TRAINING, scratch, "--python", python, "--files", 150, "--weights-mib", 16, "--rounds", 2).stdout
    assert [row[2:] for row in speed_rows(output)] == (
        [["600 files/s", "0.50"]] * 4 + [["600 files/s", "0.25"]] + [["64.0 MiB/s", "0.50"]] * 2)
    on_mounts = [call[:4] for call in map(json.loads, (scratch / "log").read_text().splitlines()) if call[4]]
    four, ten = (["epoch", workers, 150, [108 << 10]] for workers in (4, 10))
    assert on_mounts == ([four] * 4 + [ten] * 4) * 2 + [ten] * 2 + [["load", 0, 1, [7]]] * 8


def test_training_says_what_it_needs_when_the_trainer_ends(scratch):
    done = measure(TRAINING, scratch, "in-4", "--python", "false", "--files", 1, status=1)
    assert "--python names a Python with PyTorch" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("script, words, message", [
    (SPEED, "wirte", "no row 'wirte'"),
    (SPEED, "import", "needs --environment"),
    (SPEED, "--environment /nowhere", "no /nowhere/bin/python"),
    (SPEED, "--columns plain,fast", "the columns are"),
    (SPEED, "--rounds 0", "starts at 1"),
    (SPEED, "--chart /nowhere/speed.svg", "cannot write"),
    (TRAINING, "--weights-mib 10", "multiple of 16"),
    (TRAINING, "--python /nowhere", "no program /nowhere"),
])
def test_a_wrong_command_line_is_refused_before_any_work(scratch, script, words, message):
    done = measure(script, scratch, *words.split(), status=2)
    assert message in done.stderr and not done.stdout


@pytest.mark.slow
def test_second_copy_compares_with_one_copy_and_with_cp(scratch):
    output = measure(SOURCE / "bench/measure/second-copy", scratch, "creates", "rebuild", "--rounds", 1, "--mib", 2,
                     "--files", 10).stdout
    assert re.search(r"files/s with two copies.*\n  ratio: [\d.]+ \(target: at least 0.4;", output)
    assert re.search(r"Rebuilding 4 MiB: .* cp on that disk", output)
    assert "start at 1" in measure(SOURCE / "bench/measure/second-copy", scratch, "--mib", 0, status=2).stderr
