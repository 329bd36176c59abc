"""Another user of the machine gets nothing from a job, and nothing past it."""

import hmac
import json
import os
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from harness import leftovers
from harness.host import SOURCE, wait_until
from harness.security import PYTHON, assert_works, connect, ports, read_to_end, request, script, socket_name

ASK = """import socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect("\\0" + sys.argv[1])
try:
    client.sendall(sys.stdin.buffer.read())
    sys.stdout.buffer.write(client.recv(9999))
except ConnectionError:
    pass"""

# Takes the names that it is given, prints what it hears there, and answers as a daemon would.
POSE = """import select, socket, sys
listeners = [socket.socket(socket.AF_UNIX) for _ in sys.argv[1:]]
for listener, name in zip(listeners, sys.argv[1:]):
    listener.bind("\\0" + name)
    listener.listen()
print(flush=True)
while sys.stdin not in (ready := select.select([sys.stdin, *listeners], [], [])[0]):
    client = ready[0].accept()[0]
    try:
        while heard := client.recv(9999):
            print(heard, flush=True)
            client.send(b'{"reply": {"node": 0, "nr_nodes": 1, "host": "lure", "mount": "/lure", "nodes": []}}\\n')
    except ConnectionError:
        pass"""


def test_every_door_is_closed(victim, stranger, start_job, scratch):
    victim.prefix += ["sh", "-c", 'umask 0; exec "$@"', "sh"]
    job = start_job(2, host=victim)
    victim.run("sh", "-c", f"echo results > {job.mounts[0]}/f")
    name = socket_name(job.mounts[0], job.pids[0])
    [record] = Path("/tmp").glob(f"stagefs-job-{name.split('-')[1]}-{name.split('-')[2]}-*")
    folders = [Path(node["store"]) for node in job.status()["nodes"]]
    files = [path for top in (*folders, record, job.logs) for path in top.rglob("*") if path.is_file()]
    assert any(path.read_bytes() == b"results\n" for path in files)
    for path in (job.mounts[1] / "f", *files, *(f"/proc/{job.pids[0]}/{part}" for part in ("environ", "mem", "fd/0"))):
        assert stranger.is_denied("cat", path)
    for directory in (job.mounts[0], *folders, record):
        assert stranger.is_denied("ls", directory) and stranger.is_denied("mkdir", directory / "new")
    assert "used_bytes" in victim.run(PYTHON, "-c", ASK, name, input=request("status").decode(), cwd="/").stdout
    assert stranger.python(ASK, name, input=request("down", discard=True).decode()).stdout == ""
    for words in (["status"], ["down", "--force", "--discard"], ["out", job.mounts[0] / "f", scratch / "loot"]):
        target = [] if words[0] == "out" else [job.mounts[0]]
        assert "another user" in stranger.stagectl(*words, *target, status=1, cwd="/").stderr
    assert victim.run("cat", job.mounts[1] / "f").stdout == "results\n"


def test_nobody_can_pose_as_a_daemon(plain_user, stranger, start_job, cleanup):
    job = start_job(2, host=plain_user)
    name = socket_name(job.mounts[1], job.pids[1])
    os.kill(job.pids[1], 9)
    wait_until(lambda: f"@{name}\n" not in Path("/proc/net/unix").read_text(), "the name is free")
    made_up = f"stagefs-{plain_user.uid}-{'0' * 20}-0"
    impostor = stranger.start(PYTHON, "-c", POSE, name, made_up, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
    cleanup.callback(impostor.kill)
    assert impostor.stdout.readline() == b"\n"
    nodes = json.loads(job.stagectl("status", job.mounts[1], "--json", status=1).stdout)["nodes"]
    assert [node["state"] == "up" for node in nodes] == [True, False]
    assert job.stagectl("status", "/lure", status=1).stdout == ""
    job.stagectl("down", job.mounts[1], "--force", "--discard", status=None)
    assert not job.mounted()
    assert impostor.communicate()[0] == b""


def tapped_job(start_job, scratch):
    """A job whose launcher copies what its daemon is told. Returns the job and its secret."""
    tap = script(scratch / "tap", f'shift; tee -a {scratch}/orders | "$@"')
    job = start_job(2, "--launcher", f"{tap} {{host}}", "--transport", "tcp")
    [secret] = set(re.findall('"secret":"([0-9a-f]{64})"', (scratch / "orders").read_text()))
    return job, bytes.fromhex(secret)


def test_the_secret_is_in_no_command_line_environment_file_or_core_dump(start_job, scratch):
    job, secret = tapped_job(start_job, scratch)
    assert_works(job)
    job.stagectl("out", job.mounts[0], scratch / "out")
    pids = leftovers.processes(os.environ[leftovers.MARK])
    record = Path("/tmp").glob(f"stagefs-job-*-{socket_name(job.mounts[0]).split('-')[2]}-*/*")
    files = [*record, *(path for top in (*job.stores, job.logs) for path in top.rglob("*") if path.is_file())]
    assert set(job.pids) < set(pids) and len(files) > 8
    texts = [job.stagectl(word, job.mounts[0], "--json").stdout.encode() for word in ("status", "report")]
    for path in (*files, *(Path(f"/proc/{pid}/{part}") for pid in pids for part in ("cmdline", "environ"))):
        with suppress(FileNotFoundError, ProcessLookupError):
            texts.append(path.read_bytes())
    assert not [text for text in texts if secret in text or secret.hex().encode() in text]
    assert [int(leftovers.proc_file(pid, "coredump_filter"), 16) for pid in job.pids] == [0, 0]


def shake_hands(address, secret):
    """As node 1 to node 0. Returns what it said, and whether the daemon answered with a proof of its own."""
    with connect(address) as client:
        hello = os.urandom(32) + b"".join(number.to_bytes(4, "little") for number in (protocol_version(), 1, 0, 0))
        client.sendall(hello)
        answer = client.recv(48, socket.MSG_WAITALL)
        proof = hmac.digest(secret, hello + answer + (1).to_bytes(8, "little"), "sha512")[:32]
        client.sendall(proof)
        return hello + proof, len(client.recv(32)) > 0


def protocol_version():
    return int(re.search(r"define PROTOCOL_VERSION (\d+)", (SOURCE / "fs/net/op.h").read_text())[1])


def test_a_recorded_handshake_cannot_be_replayed(start_job, scratch):
    job, secret = tapped_job(start_job, scratch)
    [address] = ports(job.pids[0])
    recording, accepted = shake_hands(address, secret)
    assert accepted and not shake_hands(address, bytes(32))[1]
    with connect(address) as client:
        client.sendall(recording)
        assert len(read_to_end(client)) == 48, "a hello, and no proof"
    assert_works(job)


def test_made_up_daemons_do_not_hide_the_users_one_job(plain_user, stranger, start_job, cleanup):
    plain_user.prefix += ["env", f"SLURM_JOB_ID={os.getpid()}"]  # so that no other test's job counts
    job = start_job(1, host=plain_user)
    name = socket_name(job.mounts[0], job.pids[0])
    names = [f"{name[:-14]}{number:012x}-0" for number in range(200)]
    impostor = stranger.start(PYTHON, "-c", POSE, *names, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
    cleanup.callback(impostor.kill)
    assert impostor.stdout.readline() == b"\n"
    assert json.loads(job.stagectl("status", "--json").stdout)["nodes"][0]["pid"] == job.pids[0]
    job.stagectl("down")
    assert impostor.communicate()[0] == b""
