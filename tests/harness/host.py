"""A place where commands run: this machine as it is, or a namespace that a test made."""

import os
import shlex
import subprocess
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("STAGEFS_BUILD", SOURCE / "build")).resolve()


def wait_until(condition, what, seconds=20):
    """Polls until condition() is true and returns its value; fails the test if that takes too long."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain until {what}"
        time.sleep(0.005)
    return value


class Host:
    """This machine and this user. Subclasses put words before each command that take it somewhere else."""

    def __init__(self, build=BUILD):
        self.prefix = []
        self.programs = {
            "stagectl": build / "tools/stagectl",
            "stagefsd": build / "tools/stagefsd",
            "stagebench": build / "bench/stagebench",
        }

    def path(self, path):
        """The name under which the test's own process finds what this host calls `path`."""
        return Path(path)

    def mkdir(self, path):
        """Makes a directory that this host's user may write to."""
        self.run("mkdir", "-p", path)
        return Path(path)

    def command(self, *words, cwd=None, env=None):
        # env(1) changes directory after the prefix has changed namespace.
        settings = ([f"--chdir={cwd}"] if cwd else []) + [f"{name}={value}" for name, value in (env or {}).items()]
        return [*self.prefix, *(["env", *settings] if settings else []), *map(os.fspath, map(_word, words))]

    def start(self, *words, cwd=None, env=None, **popen_options):
        return subprocess.Popen(self.command(*words, cwd=cwd, env=env), **popen_options)

    def run(self, *words, status=0, cwd=None, env=None, input=""):
        """Runs a command to its end. Fails the test unless it exits with `status`; None accepts any."""
        command = self.command(*words, cwd=cwd, env=env)
        done = subprocess.run(command, input=input, capture_output=True, text=True, errors="surrogateescape")
        assert status is None or done.returncode == status, (
            f"{shlex.join(command)}\nexited with {done.returncode}, not {status}\n{done.stdout[-4000:]}"
            f"{done.stderr[-4000:]}")
        return done

    def stagectl(self, *words, **options):
        return self.run(self.programs["stagectl"], *words, **options)


def _word(word):
    return str(word) if isinstance(word, int) else word


HERE = Host()
run = HERE.run
stagectl = HERE.stagectl
