"""What the security tests share: a second user, and ways to find a job's doors."""

import json
import os
import re
import resource
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from harness.host import Host

PYTHON = "/usr/bin/python3"
STRANGER = 61234  # has no account
NEEDS_STRANGER = "to act as a second user"


class Stranger(Host):
    """Another user of `host`'s machine, who sees the same mounts and programs."""

    def __init__(self, host):
        super().__init__()
        self.programs = host.programs
        entry = host.prefix[:host.prefix.index("setpriv")] if "setpriv" in host.prefix else host.prefix
        self.root = Host()
        self.root.prefix, self.root.programs = entry, host.programs
        self.prefix = [*entry, "setpriv", f"--reuid={STRANGER}", f"--regid={STRANGER}", "--clear-groups"]

    def python(self, code, *words, **options):
        return self.run(PYTHON, "-c", code, *words, cwd="/", **options)

    def is_denied(self, *words):
        done = self.run(*words, status=None, env={"LC_ALL": "C"})
        return done.returncode != 0 and re.search("Permission denied|not permitted", done.stderr)


def limited(host, **limits):
    """The host, with `prlimit` before every command: limited(HERE, nofile=256)."""
    capped = Host()
    capped.programs = host.programs
    capped.prefix = [*host.prefix, "prlimit", *(f"--{name}={value}" for name, value in limits.items())]
    return capped


def is_sanitized(program):
    return re.search(rb"__[at]san_init", Path(program).read_bytes())


def public_directory(path):
    """Like /tmp."""
    path.mkdir()
    path.chmod(0o1777)
    return path


def socket_name(mount, pid="self"):
    [line] = [line for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines() if f" {mount} " in line]
    return line.partition(" - ")[2].split()[1]


def ports(pid):
    """Where the process listens, on loopback."""
    lines = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout.splitlines()
    addresses = [line.split()[3] for line in lines if f"pid={pid}," in line]
    assert addresses and all(address.startswith("127.0.0.1:") for address in addresses)
    return [("127.0.0.1", int(address.rpartition(":")[2])) for address in addresses]


def connect(address):
    """To a port, or to a control socket by its name."""
    client = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    client.connect("\0" + address if isinstance(address, str) else address)
    client.settimeout(30)
    return client


def read_to_end(client):
    said = b""
    try:
        while piece := client.recv(65536):
            said += piece
    except ConnectionResetError:
        pass
    return said


def request(command, **args):
    return json.dumps({"version": 1, "command": command, "args": args}).encode() + b"\n"


@contextmanager
def crowd(addresses, count, openings):
    """`count` connections to each address, which say one of `openings` and then nothing."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    clients = []
    try:
        for number in range(count):
            for address in addresses:
                clients.append(connect(address))
                try:
                    clients[-1].sendall(openings[number % len(openings)])
                except (BrokenPipeError, ConnectionResetError):
                    pass
        yield clients
    finally:
        for client in clients:
            client.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def nr_descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def assert_works(job, name="after"):
    """Large enough to need the connections for bulk data, which no node has opened until then."""
    data = bytes(range(256)) * 12288
    for node, mount in enumerate(job.mounts):
        (mount / f"{name}{node}").write_bytes(data)
        assert (job.mounts[node - 1] / f"{name}{node}").read_bytes() == data
    assert {node["state"] for node in job.status()["nodes"]} == {"up"}


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path
