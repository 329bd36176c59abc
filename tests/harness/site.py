"""A computing centre on a Cluster: a plain user's account on every host, and real Slurm or sshd to reach the nodes.

Every server runs in the foreground, in the cluster's namespaces, on keys and settings that are made for one test.
"""

import os
import pwd
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from harness import leftovers
from harness.host import BUILD, Host, wait_until

PATH = "/usr/local/bin:/usr/bin:/bin"


def server_program(name):
    return shutil.which(name, path=f"{PATH}:/usr/sbin") or pytest.skip(f"{name} is not installed")


class Site:
    """`login` and `nodes[i]` run commands as `nobody`, who has a shell, a shared `home`, and StageFS on the PATH.

    The cluster's own hosts still run commands as root. Anyone may write to `cluster.disk`.
    """

    def __init__(self, cluster):
        self.cluster = cluster
        self.directory = cluster.directory / "site"
        self.account = pwd.getpwnam("nobody")
        self.home, self.build = self.directory / "home", self.directory / "build"
        self.servers = []
        for path in (self.home, self.build, self.directory / "dev"):
            path.mkdir(parents=True)
        os.chown(self.home, self.account.pw_uid, self.account.pw_gid)
        others = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("nobody:")]
        (self.directory / "passwd").write_text(
            "\n".join([*others, f"nobody:*:{self.account.pw_uid}:{self.account.pw_gid}::{self.home}:/bin/bash\n"]))
        for disk in cluster.disks:
            disk.chmod(0o1777)
        for host in cluster.hosts.values():
            host.script([
                ["mount", "--bind", BUILD, self.build],
                ["mount", "--bind", self.directory / "passwd", "/etc/passwd"],
                ["mount", "-t", "tmpfs", "none", self.directory / "dev"],
                ["mknod", "-m", "0666", self.directory / "dev/fuse", "c", 10, 229],
                ["mount", "--bind", self.directory / "dev/fuse", "/dev/fuse"],
            ])
        self.environment = {"HOME": self.home, "USER": "nobody", "LOGNAME": "nobody",
                            "PATH": f"{self.build}/tools:{self.build}/bench:{PATH}", **self.settings()}
        self.login = self._as_user(cluster.login)
        self.nodes = [self._as_user(node) for node in cluster.nodes]

    def settings(self):
        """Further variables for the user's commands."""
        return {}

    def _as_user(self, host):
        user = Host(self.build)
        user.path = host.path
        user.prefix = [*host.prefix, "setpriv", f"--reuid={self.account.pw_uid}", f"--regid={self.account.pw_gid}",
                       "--clear-groups", "env", "--unset=XDG_RUNTIME_DIR", "--unset=TMPDIR", f"--chdir={self.home}",
                       *(f"{name}={value}" for name, value in self.environment.items())]
        return user

    def serve(self, host, label, program, *words):
        with open(self.directory / f"{label}.log", "w") as log:
            self.servers.append(host.start(server_program(program), *words, env=self.settings(), cwd="/",
                                           stdin=subprocess.DEVNULL, stdout=log, stderr=log))

    def log_tails(self):
        return "".join(f"--- {path.name}\n{path.read_text(errors='replace')[-1500:]}"
                       for path in sorted([*self.directory.glob("*.log"), *self.home.glob("*.out")]))

    def processes(self):
        """Those in the cluster's network namespaces. Servers clear their children's environment, so this finds more."""
        hosts = {os.readlink(f"/proc/{host.holder.pid}/ns/net"): host.holder.pid
                 for host in self.cluster.hosts.values()}
        found = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):
                if hosts.get(os.readlink(f"/proc/{pid}/ns/net"), pid) != pid:
                    found.append(pid)
        return found

    def left_behind(self):
        """StageFS's processes, mounts and folders on any host, and whatever is on the nodes' disks."""
        commands = [leftovers.proc_file(pid, "cmdline") for pid in self.processes()]
        hosts = self.cluster.hosts.values()
        return [*(command for command in commands if "stagefsd" in command),
                *(point for host in hosts for point in leftovers.mounts(pid=host.holder.pid)),
                *(path for host in hosts for path in host.path("/tmp").glob("stagefs-*")),
                *(path for disk in self.cluster.disks for path in disk.iterdir())]

    def assert_clean(self):
        with suppress(AssertionError):
            wait_until(lambda: not self.left_behind(), "nothing is left", 5)
        assert self.left_behind() == []

    def close(self):
        while pids := self.processes():
            leftovers.destroy(pids, self.cluster.directory)
            wait_until(lambda: not any(map(leftovers.alive, pids)), "the site's processes have ended")
        for server in self.servers:
            server.wait()


class SshSite(Site):
    """sshd on every node. The user's plain `ssh n2` works from any host, and prints a banner."""

    def start(self):
        keys = self.home / ".ssh"
        self.login.mkdir(keys)
        self.login.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / "id_ed25519")
        host_key = self.directory / "host_key"
        self.cluster.login.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", host_key)
        shutil.copy(keys / "id_ed25519.pub", keys / "authorized_keys")
        (keys / "known_hosts").write_text(f"* {host_key.with_suffix('.pub').read_text()}")
        (self.directory / "banner").write_text("Authorised use only.\n")
        passed = " ".join(f'"{name}={os.environ[name]}"'
                          for name in (leftovers.MARK, "ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"))
        (self.directory / "sshd_config").write_text(
            f"HostKey {host_key}\nBanner {self.directory}/banner\nPidFile none\nUsePAM no\nStrictModes no\n"
            f"PasswordAuthentication no\nKexAlgorithms curve25519-sha256\nAllowUsers nobody\nSetEnv {passed}\n")
        for name, node in zip(self.cluster.names, self.cluster.nodes):
            node.mkdir("/run/sshd")
            self.serve(node, f"sshd-{name}", "sshd", "-D", "-e", "-f", self.directory / "sshd_config")
        wait_until(lambda: all("listening" in (self.directory / f"sshd-{name}.log").read_text()
                               for name in self.cluster.names), "sshd listens")


class SlurmSite(Site):
    """munged, slurmctld on `login`, and slurmd on every node, which has 4 CPUs and 1000 MB that jobs may share."""

    def settings(self):
        return {"SLURM_CONF": self.directory / "slurm.conf"}

    def start(self, *lines):
        """`lines` are added to slurm.conf, and replace its settings of the same name."""
        directory, login = self.directory, self.cluster.login
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        self.serve(login, "munged", "munged", "--foreground", "--force", f"--socket={directory}/munge",
                   *(f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")))
        conf = {
            "ClusterName": "test", "SlurmctldHost": "login", "SlurmUser": "root",
            "AuthInfo": f"socket={directory}/munge", "StateSaveLocation": directory / "state",
            "SlurmdSpoolDir": directory / "spool-%n", "SlurmctldPidFile": "/run/slurmctld.pid",
            "SlurmdPidFile": "/run/slurmd.pid", "ProctrackType": "proctrack/linuxproc", "TaskPlugin": "task/none",
            "SlurmdParameters": "config_overrides", "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory", "DefMemPerCPU": 100, "MpiDefault": "none", "ReturnToService": 2,
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1", "KillWait": 10,
            "MailProg": "/bin/true", **dict(line.split("=", 1) for line in lines),
            "NodeName": f"{','.join(self.cluster.names)} CPUs=4 RealMemory=1000",
            "PartitionName": "all Nodes=ALL Default=YES",
        }
        (directory / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in conf.items()))
        wait_until((directory / "munge.pid").exists, "munged listens")
        self.serve(login, "slurmctld", "slurmctld", "-D", "-c")
        wait_until(lambda: "Running as primary" in (directory / "slurmctld.log").read_text(), "slurmctld listens")
        for name, node in zip(self.cluster.names, self.cluster.nodes):
            self.serve(node, f"slurmd-{name}", "slurmd", "-D", "-N", name)
        wait_until(lambda: self.login.run("sinfo", "-h", "-o", "%T").stdout == "idle\n", "the nodes are idle")

    def submit(self, script, *options):
        """Submits the lines of a bash script from `login`, on all nodes unless the options say otherwise."""
        done = self.login.run("sbatch", "--parsable", f"--nodes={len(self.nodes)}", "--output=%j.out", *options,
                              input=f"#!/bin/bash\n{script}\n")
        return BatchJob(self, done.stdout.strip())


class BatchJob:
    def __init__(self, site, job_id):
        self.site, self.id = site, job_id

    def output(self):
        """Standard output and error, so far."""
        path = self.site.home / f"{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def show(self):
        """The fields of `scontrol show job`."""
        words = self.site.login.run("scontrol", "-o", "show", "job", self.id).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def await_output(self, text, seconds=30):
        wait_until(lambda: text in self.output(), f"the job prints {text!r}", seconds)

    def wait(self, seconds=60):
        """Waits until the job has left its nodes. Returns its state and exit status, such as ("COMPLETED", 0)."""
        def ended():
            time.sleep(0.1)
            fields = self.show()
            return fields["JobState"] not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING") and fields

        fields = wait_until(ended, "the job has ended", seconds)
        return fields["JobState"], int(fields["ExitCode"].partition(":")[0])
