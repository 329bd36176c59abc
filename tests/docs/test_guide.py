"""Runs the guide's examples, as a plain user and against real daemons.

Each ```sh block is a script of its own, and those of a page run in order. A command must succeed, unless its line ends
with "# exits with N". Only the scheduler and the user's programs are stand-ins. The commands that build and install
are not in such blocks: tests/tools/packaging runs them.
"""

import re

import pytest

from harness import manual
from harness.host import SOURCE

pytestmark = pytest.mark.medium

GUIDE = SOURCE / "docs/guide"

SETUP = r"""
mkdir -p bin tmp scratch/case scratch/images
cat >bin/srun <<'END'
#!/bin/bash
while [[ $1 == -* ]]; do
    [[ $1 != --chdir ]] || { cd "$2" && shift; }
    shift
done
exec "$@"
END
cat >bin/sbatch <<'END'
#!/bin/bash
SLURM_JOB_END_TIME=$((EPOCHSECONDS + 12 * 3600)) exec bash "${@: -1}"
END
cat >simulate <<'END'
#!/bin/bash -e
[[ $(stat -f -c %T .) == fuse* ]]
echo $(($(<checkpoint) + 1)) >checkpoint.tmp
cp checkpoint.tmp checkpoint
END
cat >train.py <<'END'
import os, sys
with open("weights", "w") as weights:
    print(len(os.listdir(sys.argv[1])), os.path.relpath(sys.prefix, os.environ["STAGEFS_MOUNT"]), file=weights)
END
chmod +x bin/* simulate
echo 0 >scratch/case/checkpoint
for image in 1 2 3; do echo $image >scratch/images/$image; done
python3 -m venv --without-pip scratch/venv
"""

# What each page's examples must leave in $SCRATCH. None stands for a file that must not be there.
RESULTS = {
    "install.md": {},
    "first-job.md": {"case/checkpoint": "2", "results/checkpoint": "3"},
    "staging-or-backing.md": {"results/step1/checkpoint": "1", "results/step2/checkpoint": "1", "case/checkpoint": "1",
                              "results/step1/checkpoint.tmp": None, "case/checkpoint.tmp": None},
    "restarts.md": {"case/checkpoint": "3", "case/checkpoint.prev": None},
    "python.md": {"model/weights": "3 venv", "in-place/weights": "3 venv"},
    "lost-node.md": {"saved/a": "one", "saved/b": "two", "rescued/a": "one", "rescued/b": "two",
                     "restarted/answer": "42"},
    "messages.md": {"results/answer": "42"},
}


def as_script(example, home):
    checked = re.sub(r"^(.*?) +# exits with (\d+)$", r"status=0; \1 || status=$?; test $status = \2", example,
                     flags=re.MULTILINE)
    return checked.replace("/tmp/bb", f"{home}/bb")


@pytest.mark.parametrize("page", sorted(page.name for page in GUIDE.glob("*.md")))
def test_the_examples_work(page, plain_user):
    home = plain_user.home
    env = {"HOME": home, "SCRATCH": home / "scratch", "TMPDIR": home / "tmp",
           "PATH": f"{home}/bin:{plain_user.programs['stagectl'].parent}:/usr/bin:/bin"}
    examples = manual.shell_examples(GUIDE / page)
    assert examples
    for script in [SETUP, *(as_script(example, home) for example in examples)]:
        plain_user.run("bash", "-exc", script, cwd=home, env=env)

    for name, content in RESULTS[page].items():
        path = home / "scratch" / name
        assert (path.read_text().strip() if path.exists() else None) == content, name
    assert not list(home.glob("**/stagefs-unsaved-*"))
    assert not list((home / "tmp").glob("stagefs-*-node*"))
