"""POSIX ACLs on a cache are those of its directory, and `df` counts what that holds as free."""

import errno
import os

import pytest

from harness import files
from harness.backing import flush, shell
from harness.files import MIB, noise
from harness.host import HERE, wait_until
from harness.security import NEEDS_STRANGER, STRANGER, Stranger
from harness.staging import write

BEFORE = """echo 1 > shared; chmod 600 shared; setfacl -m u:4242:rw shared; echo 2 > plain
            mkdir project; setfacl -d -m u:4343:rw,g::r,o::- project; echo 3 > project/old"""


def acls(top):
    paths = sorted(str(path.relative_to(top)) for path in top.rglob("*"))
    return HERE.run("getfacl", "-n", *paths, cwd=top).stdout


@pytest.mark.parametrize("script", [
    "cp -p shared copy; cp -p plain project/plain; cp -a project twin; cp -p shared plain",
    "setfacl -m u:5:r,g:6:- plain; setfacl -b shared; chmod g-w project/old; echo more > project/old",
    "echo 4 > project/new; mkdir project/sub; echo 5 > project/sub/f; mkfifo project/pipe; echo 6 > shared",
    "setfacl -k project; echo 4 > project/new; mkdir project/sub; echo 5 > project/sub/f",
    "mkdir d d/sub; echo 4 > d/before; echo 5 > d/sub/f; setfacl -d -m u:7:rwx d; echo 6 > d/after",
    "echo 4 > f; ln f project/g; mkdir d project/e; echo 5 > d/f; echo 6 > project/e/f; mv d project; mv project/e .",
    "setfacl -x u:4242 shared; setfacl -m u:8:r shared; echo 4 >> shared; setfacl -m u:9:r project",
])
def test_the_mount_and_its_directory_get_the_acls_that_a_local_one_does(start_job, home, scratch, script):
    twin = HERE.mkdir(scratch / "twin")
    for top in (home, twin):
        HERE.run("sh", "-ec", BEFORE, cwd=top)
    job = start_job(2, "--backing", home)
    assert acls(job.mounts[0]) == acls(twin)
    shell(job, script, 1)
    HERE.run("sh", "-ec", script, cwd=twin)
    assert acls(job.mounts[0]) == acls(job.mounts[1]) == acls(twin)
    assert flush(job) == "" and acls(home) == acls(twin)


def test_a_new_file_gets_the_default_acl_that_the_directory_has_by_then(start_job, home):
    HERE.run("sh", "-ec", BEFORE, cwd=home)
    job = start_job(1, "--backing", home)
    shell(job, "ls project")
    HERE.run("setfacl", "-d", "-x", "u:4343", home / "project")
    shell(job, "mkdir project/sub; echo 4 > project/new; echo 5 > project/sub/f")
    flush(job)
    assert "4343" not in HERE.run("getfacl", "-Rn", "sub", "new", cwd=home / "project").stdout


def test_a_mask_does_not_become_the_groups_right_where_a_file_is_moved(start_job, home):
    HERE.run("sh", "-ec", "mkdir private; setfacl -d -m u:4242:rw,g::-,o::- private", cwd=home)
    job = start_job(1, "--backing", home)
    shell(job, "exec 3> private/f; echo secret >&3; chmod 660 private/f; mv private/f f")
    flush(job)
    assert "group::---" in acls(home).split("# file: private")[0]


def test_nor_where_someone_else_has_given_a_result_an_acl(start_job, home, eager):
    job = start_job(1, "--backing", home, "--timeout", "2")
    shell(job, "umask 077; echo secret > f")
    flush(job)
    HERE.run("sh", "-ec", "setfacl -m u:4242:r f; touch -d @5 f", cwd=home)
    wait_until(lambda: (job.mounts[0] / "f").stat().st_mtime == 5, "that shows")
    shell(job, "cp -p f copy")
    flush(job)
    assert acls(home).count("group::---") == 2 and acls(home).count("user:4242:r--") == 1


def test_a_directory_shuts_someone_out_before_its_new_files_arrive(start_on_pfs, pfs):
    (pfs.backing / "d").mkdir()
    job = start_on_pfs(1)
    pfs.set(attributes=1, log="", setxattr=errno.EOPNOTSUPP)
    shell(job, "setfacl -m u:4242:- d; echo secret > d/f")
    flush(job)
    done = [entry[1] for entry in pfs.log() if entry[1] == "write" or entry[1:3] == ("chmod", "/d")]
    assert done[0] == "chmod" and "write" in done
    assert (pfs.backing / "d").stat().st_mode & 0o777 == 0o700


def test_where_an_acl_cannot_be_kept_nobody_gains_by_that(start_on_pfs, pfs):
    job = start_on_pfs(1)
    pfs.set(setxattr=errno.EOPNOTSUPP)
    shell(job, """echo 1 > mask; chmod 600 mask; setfacl -m u:4242:rw mask
                  echo 2 > denied; chmod 644 denied; setfacl -m u:4242:- denied""")
    assert "did not take some ACLs" in flush(job)
    assert [(pfs.backing / name).stat().st_mode & 0o777 for name in ("mask", "denied")] == [0o600, 0o600]


@pytest.mark.root(NEEDS_STRANGER)
def test_other_users_get_what_an_acl_says_and_no_more(start_job, home):
    stranger = Stranger(HERE)
    job = start_job(2, "--backing", home, "--allow-other")
    shell(job, f"""chmod 755 .; echo 1 > given; chmod 600 given; setfacl -m u:{STRANGER}:r given
                   echo 2 > denied; chmod 644 denied; setfacl -m u:{STRANGER}:- denied""")
    given, denied = job.mounts[1] / "given", job.mounts[1] / "denied"
    assert stranger.run("cat", given).stdout == "1\n"
    assert stranger.is_denied("cat", denied)
    stranger.run("setfacl", "-b", denied, status=1)
    shell(job, f"setfacl -m u:{STRANGER}:-,u:4242:r given")
    assert stranger.is_denied("cat", given)


def test_df_counts_only_what_is_still_to_be_written_back(start_job, home):
    def used_mib(mount):
        space = os.statvfs(mount)
        assert space.f_blocks * space.f_frsize == 16 * MIB
        return round((space.f_blocks - space.f_bavail) * space.f_frsize / MIB)

    write(home, {"input": noise(12 * MIB)})
    job = start_job(2, "--backing", home, "--capacity", "8M", "--exclude", "*.tmp")
    shell(job, "cat input > /dev/null", 1)
    assert used_mib(job.mounts[0]) == 0
    write(job.mounts[1], {"scratch.tmp": noise(2 * MIB)})
    with files.opened(job.mounts[0] / "result") as fd:
        os.write(fd, noise(3 * MIB))
        assert used_mib(job.mounts[0]) == used_mib(job.mounts[1]) == 5
    flush(job)
    assert used_mib(job.mounts[1]) == 2
    shell(job, "rm scratch.tmp")
    wait_until(lambda: used_mib(job.mounts[1]) == 0, "all is free")
