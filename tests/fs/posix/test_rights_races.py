"""The kernel judges a plain user by a directory's present rights, though other nodes keep changing its link count."""

import sys

import pytest

MAKE_AT_ONCE = """
import os, sys
start, go = os.pipe()
for rank, path in enumerate(sys.argv[2:]):
    if not os.fork():
        os.close(go)
        os.read(start, 1)
        try:
            os.mkdir(f"{path}/{sys.argv[1]}-{rank}")
        except OSError as error:
            print(error, flush=True)
        os._exit(0)
os.close(go)
for path in sys.argv[2:]:
    os.wait()
"""


def refusals(user, name, directories):
    return user.run(sys.executable, "-c", MAKE_AT_ONCE, name, *directories, cwd="/").stdout


@pytest.mark.medium
@pytest.mark.parametrize("attempt", range(4))
def test_all_nodes_make_a_directory_as_their_first_call(start_job, plain_user, attempt):
    job = start_job(8, host=plain_user)
    assert refusals(plain_user, "d", job.mounts) == ""


@pytest.mark.medium
def test_all_nodes_make_a_directory_in_one_that_was_just_opened_to_them(start_job, plain_user):
    job = start_job(8, host=plain_user)
    for attempt in range(12):
        views = [mount / f"d{attempt}" for mount in job.mounts]
        plain_user.run("sh", "-ec", 'mkdir -m 500 "$1"; ls -ld "$@"; chmod 700 "$1"', "sh", *views, cwd="/")
        assert refusals(plain_user, "sub", views) == ""
