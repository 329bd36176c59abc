"""Keeps a hung file system from hanging the run.

No signal ends a call that a FUSE daemon has accepted, and a page fault on a mount even stops Python's other threads. So
a separate process holds each test's deadline. When that passes, or pytest dies, it destroys what the run started.
"""

import os
import select
import subprocess
import sys
from pathlib import Path

from harness import leftovers

# pytest's own alarm comes first, since it gives the better traceback.
GRACE_S = 3
# The clean-up that follows may hang in its turn.
REPEAT_S = 20


class Watchdog:
    def __init__(self, root):
        self.root = root
        environment = {name: value for name, value in os.environ.items() if name != leftovers.MARK}
        self.process = subprocess.Popen([sys.executable, "-m", "harness.watchdog", root], stdin=subprocess.PIPE,
                                        bufsize=0, cwd=Path(__file__).parents[1], env=environment,
                                        start_new_session=True)

    def set_deadline(self, seconds):
        """0 stands for none."""
        self.process.stdin.write(b"%d\n" % seconds)

    def take_report(self):
        """What was stuck, if a deadline has passed since the last call."""
        path = self.root / "overdue"
        if not path.exists():
            return ""
        report = path.read_text(errors="replace")
        path.unlink()
        return report

    def close(self):
        self.process.stdin.write(b"end\n")
        self.process.stdin.close()
        self.process.wait()


def watch(root):
    pytest_pid = os.getppid()
    limit_s = None
    while True:
        if not select.select([0], [], [], limit_s)[0]:
            pids = leftovers.processes(root)
            lines = ["the deadline passed; these were running:", *map(leftovers.describe, [pytest_pid, *pids])]
            (root / "overdue").write_text("\n".join(lines), errors="replace")
            leftovers.destroy(pids, root)
            limit_s = REPEAT_S
            continue
        words = os.read(0, 4096).split()
        if not words or words[-1] == b"end":
            break
        limit_s = int(words[-1]) + GRACE_S if int(words[-1]) else None
    leftovers.destroy(leftovers.processes(root), root)
    if not os.environ.get("STAGEFS_TEST_KEEP"):
        subprocess.run(["chmod", "-R", "u+rwx", root], capture_output=True)
        subprocess.run(["rm", "-rf", "--one-file-system", root])


if __name__ == "__main__":
    watch(Path(sys.argv[1]))
