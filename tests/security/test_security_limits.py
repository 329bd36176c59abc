"""Past a stated limit comes a quick refusal, and crowds and garbage leave a job running."""

import json
import os
import random
import subprocess
from contextlib import suppress

import pytest

from harness import leftovers
from harness.host import HERE, wait_until
from harness.security import (assert_works, connect, crowd, is_sanitized, limited, nr_descriptors, ports, read_to_end,
                              request, script, socket_name)

MIB = 1 << 20
GARBAGE = random.Random(1).randbytes(5000)
# Nothing, and a handshake that ends at each of its stages.
OPENINGS = [b"", b"", GARBAGE[:1], GARBAGE[:47], GARBAGE[:48], GARBAGE[:79], GARBAGE]


def capped():
    """Commands get 20 s of processor time and 256 MiB. A sanitizer reserves terabytes."""
    if is_sanitized(HERE.programs["stagectl"]):
        return limited(HERE, cpu=100)
    return limited(HERE, cpu=20, **{"as": 256 * MIB})


def fed(host, producer, *words):
    """Runs stagectl on what a shell command prints, which may never end."""
    return host.run("sh", "-c", f'{producer} | "$@"', "sh", host.programs["stagectl"], *words, status=None)


@pytest.mark.parametrize("hosts, cause", [
    ("n[1-999999999]", "at most 65536 hosts"),
    ("n[1-65537]", "at most 65536 hosts"),
    ("n" + "[0-9]" * 200, "at most 65536 hosts"),
    ("a[1-60000],b[1-60000]", "at most 65536 hosts"),
    ("n[1-99999999999999999999999]", "bad range"),
    ("n" + "[1]" * 20000, "at most 255 bytes"),
    ("[" * 100000, "bad range"),
    pytest.param("n[1-65536]," * 10000, "4194304 names", marks=pytest.mark.slow),
    pytest.param(f"n[1-65536]{'[1]' * 248}," * 65, "4194304 names", marks=pytest.mark.slow),
    ("@/dev/zero", "limit of 64 MiB"),
], ids=lambda text: text[:24])
def test_host_lists(hosts, cause, scratch):
    # Wrong words are a usage error; what is wrong in a file is not.
    done = capped().stagectl("up", "--mount", scratch / "m", "--hosts", hosts, "--launcher", "false {host}",
                             status=1 if hosts.startswith("@") else 2)
    assert cause in done.stderr and len(done.stderr) < 1000


@pytest.mark.parametrize("producer, cause", [
    ("cat /dev/zero", "NUL byte"),
    ("tr '\\0' a < /dev/zero", "longer than the limit"),
    ("yes ''", "at most 4000000 lines"),
    ("yes 'one two three'", "at most 4000000 lines"),
    ("yes '/etc/passwd MOUNT/f'", "at most 4000000 lines"),
    pytest.param('yes "#$(printf %60000s)x"', "at most 512 MiB", marks=pytest.mark.slow),
], ids=["zeros", "one-line", "empty-lines", "bad-lines", "good-lines", "comments"])
def test_endless_manifests(producer, cause, start_job):
    job = start_job(1)
    done = fed(capped(), producer.replace("MOUNT", str(job.mounts[0])), "in", "--manifest", "-")
    assert done.returncode == 1 and cause in done.stderr and len(done.stderr) < 100000
    assert job.status()["transfers"] == []


def test_patterns_and_paths(start_job, scratch):
    job = start_job(1, host=limited(HERE, cpu=100))
    source, target = scratch / "in", job.mounts[0] / "in"
    (source / ("a" * 255) / ("a" * 255)).mkdir(parents=True)
    (source / ("a" * 255) / ("a" * 255) / ("a" * 255)).write_text("kept")
    # Either would take a backtracking matcher for ever.
    capped().stagectl("in", "--exclude", "*a" * 100 + "b", "--exclude", "**a" * 300 + "b", source, target)
    assert [path.read_text() for path in target.glob("*/*/*")] == ["kept"]
    # A bad pattern is a usage error. A path that cannot be looked up is a failure, as with any other errno.
    for words, status, cause in [(["--exclude", "a" * 1025, source, target], 2, "1024"),
                                 (["--exclude=a"] * 1001 + [source, target], 2, "1000"),
                                 ([source, f"{target}{'/a' * 50000}"], 1, "too long")]:
        done = capped().stagectl("in", *words, status=status)
        assert cause in done.stderr.replace(",", "") and len(done.stderr) < 2000


@pytest.mark.slow
def test_a_tree_that_is_too_deep(start_job, scratch):
    job = start_job(1)
    fd = os.open(scratch, os.O_RDONLY)
    for _ in range(4200):
        os.mkdir("d", dir_fd=fd)
        below = os.open("d", os.O_RDONLY, dir_fd=fd)
        os.close(fd)
        fd = below
    os.close(fd)
    assert "4096" in capped().stagectl("in", scratch / "d", job.mounts[0] / "d", status=1).stderr.replace(",", "")
    assert_works(job)


def peak_bytes(pid):
    return int(leftovers.proc_file(pid, "status").partition("VmHWM:")[2].split()[0]) << 10


def test_requests_that_are_too_large_or_too_deep(start_job):
    job = start_job(1)
    before = peak_bytes(job.pids[0])

    def answer(*pieces):
        with connect(socket_name(job.mounts[0])) as client:
            with suppress(ConnectionError):
                for piece in pieces:
                    client.sendall(piece)
            return json.loads(client.makefile("rb").readline())

    def nested(depth):
        options = b'{"mount": "/m", "more": ' + b"[" * depth + b"]" * depth + b"}"
        return request("transfer-add", options="HERE").replace(b'"HERE"', options)

    assert "limit of 8 MiB" in answer(b'{"a": [', *[b"[]," * MIB] * 300)["message"]
    assert "reply" in answer(nested(61)) and "reply" in answer(request("hello", text='\\"[' * 100))
    for depth in (62, 2040, 100000):
        assert "64 deep" in answer(nested(depth))["message"]
    assert peak_bytes(job.pids[0]) - before < 100 * MIB
    assert_works(job)


@pytest.mark.parametrize("files", [256, pytest.param(8192, marks=pytest.mark.slow)])
def test_crowds_leave_the_job_running(files, start_job):
    job = start_job(3, "--timeout", "10m", "--transport", "tcp", host=limited(HERE, nofile=files))
    pid, name = job.pids[2], socket_name(job.mounts[2])
    before = nr_descriptors(pid)
    with crowd(ports(pid), 1500, OPENINGS), \
            crowd([name], 1100, [b"", b'{"version": 1, "comm', GARBAGE, request("hello"), b""]):
        assert_works(job)
        job.stagectl("where", job.mounts[2] / "after0")
        assert nr_descriptors(pid) < before + 30 + min(files // 2, 3 * 1024)
    wait_until(lambda: nr_descriptors(pid) < before + 30, "the crowd's descriptors are closed")


def test_a_silent_caller_is_dropped_at_the_timeout(start_job):
    job = start_job(1, "--timeout", "1s", "--transport", "tcp")
    with connect(ports(job.pids[0])[0]) as client:
        assert read_to_end(client) == b""


def test_too_many_commands_are_refused_but_status_and_cancel_are_not(start_job, scratch):
    job = start_job(1, host=limited(HERE, nofile=256))
    (scratch / "f").write_bytes(GARBAGE * 1000)
    transfer = int(job.stagectl("in", "--async", "--bwlimit", "1K", scratch / "f", job.mounts[0]).stdout)
    with crowd([socket_name(job.mounts[0])], 24, [request("transfer-wait", id=transfer)]) as clients:
        assert all(client.recv(1) for client in clients)
        assert "24 commands" in job.stagectl("layout", job.mounts[0], status=1).stderr
        assert job.status()["transfers"]
        job.stagectl("cancel", transfer, "--mount", job.mounts[0])
    wait_until(lambda: not job.stagectl("layout", job.mounts[0], status=None).returncode, "there is room again")


@pytest.mark.slow
def test_crowds_on_the_fabrics_port(start_job):
    job = start_job(3, "--transport", "fabric", "--timeout", "1m", host=limited(HERE, nofile=8192))
    with crowd(ports(job.pids[2]), 1000, OPENINGS):
        assert_works(job)


def test_a_crowd_does_not_hold_up_the_start(scratch, cleanup):
    heard, go = scratch / "heard", scratch / "go"
    launcher = script(scratch / "launch", f'''"$@" | {{ read -r line; read -r line; echo "$line" > {heard}
        until [ -e {go} ]; do sleep 0.01; done; cat {heard} -; }}''')
    cleanup.callback(HERE.stagectl, "down", scratch / "m", "--force", "--discard", status=None)
    up = limited(HERE, nofile=256).start(HERE.programs["stagectl"], "up", "--nodes", 1, "--launcher", launcher,
                                         "--mount", scratch / "m", "--store", scratch, stderr=subprocess.PIPE)
    wait_until(lambda: heard.exists() and heard.read_text().endswith("}\n"), "the daemon listens")
    port = json.loads(heard.read_text().partition("@stagefsd ")[2])["port"]
    half_a_frame = bytes(24) + (900).to_bytes(4, "big") + bytes(100)
    with crowd([("127.0.0.1", port)], 1000, [*OPENINGS, half_a_frame]):
        go.touch()
        said = up.communicate()[1]
        assert up.returncode == 0, said
