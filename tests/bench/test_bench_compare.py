"""stagecompare: the order of runs, the ratios, the chart, and what it does when a target fails."""

import json
import re
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from harness.bench import STAGECOMPARE, its_mpi
from harness.host import HERE, run, wait_until

IOR = "--workload=tiny=ior -b 4k -t 4k -F"


def compare(directory, *words, **options):
    for name in "a", "b", "n0", "n1":
        (directory / name).mkdir(exist_ok=True)
    return run(STAGECOMPARE, *words, cwd=directory, env=its_mpi().environment, **options)


def leftovers(directory):
    return list(directory.glob("*/stagecompare-*"))


@pytest.mark.medium
def test_targets_alternate_and_nodes_get_their_prefix(tmp_path):
    prefix = """b=sh -c 'echo "$0" >>log; exec "$@"' node{node}"""
    done = compare(tmp_path, IOR, "--nodes", 2, "--rounds", 2, "--json", "r.json", "--table", "t.md", "a", "b=n{node}",
                   "--prefix", prefix)
    record = json.loads((tmp_path / "r.json").read_text())
    assert [one["target"] for one in record["runs"]] == ["a", "b", "b", "a"]
    assert sorted((tmp_path / "log").read_text().split()) == ["node0", "node0", "node1", "node1"]
    assert "Median of 2 rounds; 2 ranks on 2 nodes" in done.stdout == (tmp_path / "t.md").read_text()
    assert re.search(r"\| tiny \| write \| [\d,.]+ MiB/s \| [\d.]+ \|", done.stdout)
    assert not leftovers(tmp_path)


@pytest.mark.medium
def test_ratios_are_of_medians_and_names_stay_text(tmp_path):
    odd = "<b>|&"
    compare(tmp_path, IOR, "--rounds", 1, "--json", "r.json", "a", f"{odd}=b", "c=n0")
    record = json.loads((tmp_path / "r.json").read_text())
    sample, record["runs"] = json.dumps(record["runs"][0]), []
    for target, rates in {"a": [900, 100, 200], odd: [50, 1, 60], "c": [500, 500, 9000]}.items():
        for number, rate in enumerate(rates):
            record["runs"].append({**json.loads(sample), "target": target, "round": number})
            record["runs"][-1]["result"]["phases"][0]["rate"]["median"] = rate
    (tmp_path / "r.json").write_text(json.dumps(record))

    lines = compare(tmp_path, "--from", "r.json", "--rows", "tiny: write", "--chart", "c.svg").stdout.splitlines()
    assert lines[0] == r"| Workload | Phase | a | \<b\>\|\& | c |"
    assert lines[2:4] == ["| tiny | write | 200 MiB/s | 0.25 | **2.50** |", ""]
    chart = list(ElementTree.parse(tmp_path / "c.svg").getroot())
    assert {odd, "0.25", "2.50"} <= {part.text for part in chart}
    slower, faster = (float(part.get("width")) for part in chart if part.get("fill") in ("#d9822b", "#2b7bba"))
    assert slower / faster == pytest.approx(1.513, abs=0.02)  # log 4 / log 2.5


@pytest.mark.parametrize("script, timeout, message", [
    ('"$@" --keep >/dev/null; echo broken >&2; exit 3', "1m", "broken"),
    pytest.param("exec sleep 60", "8s", "no result within 8 s", marks=pytest.mark.slow)])
def test_a_failed_target_is_shown_and_the_others_go_on(tmp_path, script, timeout, message):
    (tmp_path / "wrap").write_text(f'case "$*" in *"--dir b/"*) {script};; *) exec "$@";; esac')
    done = compare(tmp_path, IOR, "--rounds", 2, "--timeout", timeout, "--prefix", "b=sh wrap", "a", "b", status=1)
    assert done.stderr.count(f"tiny on b: {message}") == 1
    assert re.search(r"\| tiny \| read \| [\d,.]+ MiB/s \| failed \|", done.stdout)
    assert not leftovers(tmp_path)


@pytest.mark.medium
def test_an_interrupt_keeps_the_results_so_far(tmp_path):
    (tmp_path / "a").mkdir()
    waits = "--workload=argot --cells 4 --after 'touch started; exec sleep 60'"
    process = HERE.start(STAGECOMPARE, IOR, waits, "a", "b=a", cwd=tmp_path, env=its_mpi().environment,
                         stdout=subprocess.PIPE, text=True)
    wait_until((tmp_path / "started").exists, "the second workload runs")
    process.send_signal(signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == 1 and "| tiny | write |" in output and "interrupted" in output
    assert not leftovers(tmp_path)


def test_a_time_limit_drops_whole_rounds(tmp_path):
    assert "Median of 1 round;" in compare(tmp_path, IOR, "--time-limit", "0.001", "a", "b").stdout


@pytest.mark.parametrize("words, status, message", [
    (["a"], 2, "at least two"),
    (["a", "a"], 2, "two targets are called 'a'"),
    (["a", "n{node}"], 2, "needs --nodes"),
    (["a", "b", "--prefix", "c=env"], 2, "no target 'c'"),
    (["a", "b", "--rounds", "0"], 2, "whole number"),
    (["a", "b", "--workload", "ior -k"], 2, "cannot take -k"),
    (["a", "b", "--workload", "ior -b 1x"], 2, "not a size"),
    (["a", "missing"], 1, "missing is not a directory"),
    (["a", "b", "--chart", "missing/c.svg"], 1, "cannot write"),
    (["--from", "/dev/null"], 1, "was not written by"),
])
def test_mistakes_are_refused(tmp_path, words, status, message):
    done = compare(tmp_path, *words, status=status)
    assert message in done.stderr and not done.stdout


def test_help_and_version():
    assert "Default workloads" in run(STAGECOMPARE, "--help").stdout
    assert re.fullmatch(r"stagecompare \d+\.\d+\.\d+\n", run(STAGECOMPARE, "--version").stdout)
