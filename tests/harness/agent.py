"""Another process that runs Python on request: a second owner of locks, one to kill, or one that may get SIGBUS."""

import pickle
import select
import subprocess
import sys

_SERVE = """
import fcntl, mmap, os, pickle, signal, struct, sys, time
from fcntl import *
while True:
    try:
        code, values = pickle.load(sys.stdin.buffer)
    except EOFError:
        break
    globals().update(values)
    try:
        first, _, last = code.rpartition("\\n")
        exec(first)
        answer = eval(last)
    except Exception as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


class Agent:
    def __init__(self, launcher=(), **popen_options):
        self.process = subprocess.Popen([*launcher, sys.executable, "-I", "-S", "-c", _SERVE], stdin=subprocess.PIPE,
                                        stdout=subprocess.PIPE, **popen_options)

    def begin(self, code, **values):
        """Starts some lines, of which the last is an expression. `values` become variables, and stay."""
        pickle.dump((code, values), self.process.stdin)
        self.process.stdin.flush()

    def is_waiting(self):
        """Whether those lines still run a short while from now."""
        return not select.select([self.process.stdout], [], [], 0.05)[0]

    def finish(self):
        answer = pickle.load(self.process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def do(self, code, **values):
        self.begin(code, **values)
        return self.finish()

    def kill(self):
        """Returns once the process has closed its files."""
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


def may_see_calls(agent):
    """Asks a child of this process about its sibling, as Yama allows only a parent."""
    other = Agent()
    try:
        return bool(other.do("open(f'/proc/{pid}/syscall').read()", pid=agent.process.pid))
    except PermissionError:
        return False
    finally:
        other.kill()
