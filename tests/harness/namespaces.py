"""Hosts made of namespaces: the nodes of a cluster, and a machine on which a plain user may use FUSE.

No namespace has a name. Each lasts as long as one process that waits on a pipe from pytest, so none outlives the run.
"""

import os
import pwd
import shlex
import subprocess
from pathlib import Path

from harness import leftovers
from harness.host import BUILD, SOURCE, Host

# Reserved for documentation, and joined to nothing outside the cluster's own namespaces.
SUBNET = "192.0.2"
# Words that run a command as on a site that allows no user namespace. The limit is that of one which they make.
NO_NAMESPACES = ["unshare", "-r", "sh", "-ec", 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"', "sh",
                 "setpriv", "--bounding-set=-sys_admin"]


class Namespace(Host):
    def __init__(self, *kinds, build=BUILD):
        super().__init__(build)
        self.holder = subprocess.Popen(["unshare", "--mount", *kinds, "sh", "-c", "echo; read -r never"], cwd="/",
                                       stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline(), "unshare could not make a namespace"
        self.prefix = ["nsenter", f"--target={self.holder.pid}", "--mount", *kinds]
        # Our copies of other jobs' mounts would keep those alive after their `down`.
        for point in leftovers.mounts(pid=self.holder.pid):
            self.run("umount", "--lazy", "--no-canonicalize", "--internal-only", point, status=None)

    def path(self, path):
        return Path(f"/proc/{self.holder.pid}/root{path}")

    def script(self, lines):
        """Runs several commands, given as lists of words, for the price of one."""
        self.run("sh", "-ec", "\n".join(shlex.join(map(str, line)) for line in lines))

    def close(self):
        self.holder.kill()
        self.holder.communicate()


class PlainUser(Namespace):
    """The user `nobody`, with no capability, on a machine whose /dev/fuse has the usual mode 0666."""

    def __init__(self, directory):
        # The build may lie below a directory that only root can enter.
        super().__init__(build=directory / "build")
        account = pwd.getpwnam("nobody")
        self.uid, self.gid = account.pw_uid, account.pw_gid
        self.home = self.mkdir(directory / "home")
        self.script([
            ["mkdir", directory / "dev", directory / "build"],
            ["mount", "--bind", BUILD, directory / "build"],
            ["mount", "-t", "tmpfs", "none", directory / "dev"],
            ["mknod", "-m", "0666", directory / "dev/fuse", "c", 10, 229],
            ["mount", "--bind", directory / "dev/fuse", "/dev/fuse"],
        ])
        self.prefix += ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", "--clear-groups",
                        "env", "--unset=XDG_RUNTIME_DIR", f"HOME={self.home}", "USER=nobody", "LOGNAME=nobody"]

    def mkdir(self, path):
        path.mkdir(parents=True, exist_ok=True)
        os.chown(path, self.uid, self.gid)
        return path


class Cluster:
    """Nodes n1, n2, ... on one switch, each with its own address, host name, mounts, /tmp, /run and local disk.

    `disk` is the same path on every node, and each node's own directory (`disks[i]`, seen from outside). The rest of
    the run's directory is shared, like a parallel file system. `login` is on the network too, but is not a node.
    """

    def __init__(self, directory, count, shared):
        self.directory = directory
        self.names = [f"n{number + 1}" for number in range(count)]
        self.addresses = {name: f"{SUBNET}.{number + 1}" for number, name in enumerate([*self.names, "login"])}
        self.disk = directory / "nvme"
        self.disks = [directory / name / "nvme" for name in self.names]
        self.disk.mkdir()
        (directory / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in self.addresses.items()))
        self.switch = Namespace("--net")
        self.switch.script([["ip", "link", "add", "bridge0", "up", "type", "bridge"]])
        self.hosts = {name: self._add_host(name, [shared, BUILD, SOURCE]) for name in self.addresses}
        self.nodes = [self.hosts[name] for name in self.names]
        self.login = self.hosts["login"]
        self.launcher = f"{self._write_launcher('enter', self._EXEC)} {{host}}"
        self.rsh = self._write_launcher("rsh", self._SHELL)

    _EXEC = '"$@"'
    _SHELL = 'sh -c "$*"'

    def _add_host(self, name, shared):
        host = Namespace("--net", "--uts")
        own = self.directory / name
        for part in ("nvme", "tmp"):
            (own / part).mkdir(parents=True)
        (own / "tmp").chmod(0o1777)
        self.switch.script([
            ["ip", "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", host.holder.pid],
            ["ip", "link", "set", name, "master", "bridge0", "up"],
        ])
        lines = [
            ["hostname", name],
            ["ip", "address", "add", f"{self.addresses[name]}/24", "dev", "eth0"],
            ["ip", "link", "set", "eth0", "up"],
            ["ip", "link", "set", "lo", "up"],
            ["mount", "--bind", self.directory / "hosts", "/etc/hosts"],
            ["mount", "-t", "tmpfs", "-o", "mode=0755", "none", "/run"],
        ]
        for path in (path for path in shared if path.is_relative_to("/tmp") and path.exists()):
            inside = own / path.relative_to("/")
            lines += [["mkdir", "-p", inside], ["mount", "--bind", path, inside]]
        host.script([*lines, ["mount", "--rbind", own / "tmp", "/tmp"], ["mount", "--bind", own / "nvme", self.disk]])
        return host

    def _write_launcher(self, file_name, command):
        cases = "".join(f"{name}) shift; exec {shlex.join(host.prefix)} {command} ;;\n"
                        for name, host in self.hosts.items())
        path = self.directory / file_name
        path.write_text(f'#!/bin/sh\ncase $1 in\n{cases}*) echo "no such host: $1" >&2; exit 255 ;;\nesac\n')
        path.chmod(0o755)
        return path

    def set_link(self, name, up):
        """Pulls a host's cable, or plugs it in again."""
        self.switch.run("ip", "link", "set", name, "up" if up else "down")

    def close(self):
        for host in [*self.hosts.values(), self.switch]:
            host.close()
