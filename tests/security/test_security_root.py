"""A daemon of root's that lets other users in gives them no more than their own rights."""

import os
import shutil
import stat
import time

import pytest

from harness.files import snapshot
from harness.host import HERE, wait_until
from harness.security import NEEDS_STRANGER, PYTHON, STRANGER, Stranger, public_directory

# Prints each of the calls that is not refused.
TRY = """import os, sys
os.chdir(sys.argv[1])
for call in sys.stdin.read().split(";"):
    try:
        eval(call.strip())
        print(call)
    except PermissionError:
        pass"""
FORBIDDEN = """open("secret"); open("closed/f"); os.listdir("closed"); open("readable", "r+"); open("readable", "a");
    os.open("readable", os.O_RDONLY | os.O_TRUNC); os.open("secret", os.O_CREAT | os.O_RDWR); open("new", "w");
    os.truncate("readable", 0); os.chmod("readable", 0o666); os.chown("public/own", 0, 0); os.utime("readable");
    os.setxattr("readable", "user.a", b""); os.getxattr("secret", "user.a"); os.unlink("public/roots");
    os.rename("public/own", "public/roots"); os.rename("readable", "public/moved");
    os.mknod("public/null", 0o20666, 259); open("device", "w")"""

WRITES = ["os.write(fd, b'x')", "[os.pwrite(fd, b'x', 0) for _ in range(9)]", "os.ftruncate(fd, 1)",
          "os.posix_fallocate(fd, 0, 1 << 20)", "os.open(path, os.O_WRONLY | os.O_TRUNC)",
          "os.copy_file_range(os.open(path + '-source', 0), fd, 1)"]

# Makes nine calls on a file, which is enough for the preload library to ask for a grant, and lists its descriptors.
USE = """import os, sys
fd = os.open(sys.argv[1], os.O_RDONLY)
assert all(os.pread(fd, 4, 0) == b"data" for _ in range(9))
print([os.readlink(entry) for entry in os.scandir("/proc/self/fd")])"""

KEEP_TRYING = """import os, sys
os.chdir(sys.argv[2])
def make(name):
    open(name, "a").close()
while True:
    try:
        exec(sys.argv[1])
    except OSError:
        pass"""


@pytest.fixture
def roots_job(start_job, data_path):
    return start_job(2, "--allow-other", "--layout", "local", *data_path)


@pytest.mark.root(NEEDS_STRANGER)
def test_modes_bind_other_users(roots_job, scratch):
    job, stranger = roots_job, Stranger(HERE)
    top = job.mounts[0]
    (top / "closed").mkdir(0o700)
    public_directory(top / "public")
    for name, mode in {"secret": 0o600, "readable": 0o644, "closed/f": 0o666, "public/roots": 0o666}.items():
        (top / name).write_text("data")
        (top / name).chmod(mode)
    os.setxattr(top / "secret", "user.a", b"data")
    os.mknod(top / "device", stat.S_IFCHR, os.makedev(1, 3))
    (top / "device").chmod(0o666)
    stranger.run("touch", top / "public/own")
    assert (top / "public/own").stat().st_uid == STRANGER
    for mount in job.mounts:
        assert stranger.python(TRY, mount, input=FORBIDDEN + ';open("readable")').stdout == 'open("readable")\n'
    stranger.programs = {"stagectl": shutil.copy(HERE.programs["stagectl"], scratch)}
    for words in (["out", top / "secret", top / "public/loot"], ["layout", top, "stripe"], ["down", top]):
        assert "another user" in stranger.stagectl(*words, status=1, cwd="/").stderr


@pytest.mark.root(NEEDS_STRANGER)
def test_set_id_bits_give_nothing_and_go_at_a_write(roots_job):
    job, stranger = roots_job, Stranger(HERE)
    shutil.copy("/usr/bin/id", job.mounts[0] / "id")
    (job.mounts[0] / "id").chmod(0o6755)
    assert stranger.run(job.mounts[0] / "id", "-u").stdout == f"{STRANGER}\n"
    for node, mount in enumerate(job.mounts):
        paths = [mount / f"f{node}-{number}" for number in range(len(WRITES))]
        for path in paths:
            for name in (path.name, f"{path.name}-source"):
                (job.mounts[0] / name).write_text("data")
            (job.mounts[0] / path.name).chmod(0o6777)
        stranger.python("import os\n" + "".join(f"path = '{path}'; fd = os.open(path, os.O_WRONLY); {write}\n"
                                                for path, write in zip(paths, WRITES)))
        assert {write: oct((job.mounts[0] / path.name).stat().st_mode) for path, write in zip(paths, WRITES)} == \
            dict.fromkeys(WRITES, "0o100777")


@pytest.mark.root(NEEDS_STRANGER)
def test_a_chown_that_changes_nothing_clears_no_set_id_bit_of_another_users(roots_job):
    job, stranger = roots_job, Stranger(HERE)
    for name, owner in {"roots": 0, "own": STRANGER}.items():
        (job.mounts[0] / name).touch()
        os.chown(job.mounts[0] / name, owner, owner)
        (job.mounts[0] / name).chmod(0o6755)
    stranger.python(TRY, job.mounts[1], input='os.chown("roots", -1, -1); os.chown("own", -1, -1)')
    assert [oct((job.mounts[0] / name).stat().st_mode) for name in ("roots", "own")] == ["0o106755", "0o100755"]


@pytest.mark.root(NEEDS_STRANGER)
@pytest.mark.parametrize("act", ["make('own'); os.rename('own', 'f')", "make('f'); os.unlink('f')",
                                 "make('f'); os.rename('f', 'own')"],
                         ids=["replace", "remove", "move"])
def test_a_sticky_directory_guards_a_name_that_another_node_has_just_taken(roots_job, act):
    job, stranger = roots_job, Stranger(HERE)
    top = public_directory(job.mounts[0] / "public")
    other = stranger.start(PYTHON, "-c", KEEP_TRYING, act, job.mounts[1] / "public", cwd="/")
    try:
        wait_until(lambda: os.listdir(top), "the other user has begun")
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            (top / "roots").touch()
            made = (top / "roots").stat().st_ino
            (top / "roots").rename(top / "f")
            time.sleep(0.002)
            assert (top / "f").stat().st_ino == made
            (top / "f").unlink()
    finally:
        other.kill()
        other.wait()


@pytest.mark.root(NEEDS_STRANGER)
def test_a_sticky_directory_leaves_users_their_own_files_and_its_owner_all(roots_job):
    job, stranger = roots_job, Stranger(HERE)
    top = public_directory(job.mounts[0] / "public")
    stranger.run("sh", "-ec", "touch a b; mv a b; rm b; mkdir d; rmdir d; mkdir -m 1777 own", cwd=top)
    (top / "own/roots").touch()
    stranger.run("sh", "-ec", "mv own/roots own/moved; rm -rf own", cwd=job.mounts[1] / "public")
    assert not os.listdir(top)


def test_staging_makes_no_set_id_program_of_roots(stranger, start_job, scratch):
    job = start_job(1, "--allow-other", host=stranger.root)
    (scratch / "secret").write_text("root's")
    (scratch / "secret").chmod(0o600)
    stranger.root.run("mkdir", "-m", "1777", job.mounts[0] / "d", scratch / "d")
    for top in (job.mounts[0], scratch):
        stranger.run("sh", "-ec", f"install -m 6755 /usr/bin/id id; ln -s {scratch}/secret link", cwd=top / "d")
    job.stagectl("out", job.mounts[0] / "d", scratch / "copy")
    job.stagectl("in", scratch / "d", job.mounts[0] / "copy")
    for top in (job.mounts[0], scratch):
        assert stranger.run("find", top / "copy", "-perm", "/6000", "!", "-uid", STRANGER, cwd="/").stdout == ""
        assert stranger.run("cmp", top / "copy/id", "/usr/bin/id") and stranger.is_denied("cat", top / "copy/link")


@pytest.fixture
def backing(scratch):
    top = public_directory(scratch / "backing")
    (top / "closed").mkdir(0o700)
    for name, mode in {"secret": 0o600, "readable": 0o644, "closed/f": 0o666, "program": 0o6777}.items():
        (top / name).write_text("data")
        (top / name).chmod(mode)
    return top


def test_write_back_gives_a_user_nothing_of_roots(stranger, backing, start_job):
    job = start_job(2, "--allow-other", "--backing", backing, host=stranger.root)
    calls = 'open("secret"); open("closed/f"); open("readable", "a"); os.unlink("secret"); open("readable")'
    assert stranger.python(TRY, job.mounts[1], input=calls).stdout == ' open("readable")\n'
    stranger.run("sh", "-ec", "mkdir d; install -m 6755 /usr/bin/id d/id; ln -s ../secret d/link; echo more >> program",
                 cwd=job.mounts[1])
    job.stagectl("flush", job.mounts[0])
    made = [backing / "d", *(backing / "d").iterdir()]
    assert [(path.lstat().st_uid, path.lstat().st_gid) for path in made] == [(STRANGER, STRANGER)] * 3
    assert (backing / "program").read_text() == "datamore\n"
    assert oct((backing / "program").stat().st_mode) == "0o100777"


def test_a_cache_follows_no_link_that_is_swapped_in(stranger, backing, start_job):
    stranger.run("sh", "-ec", "mkdir d; echo mine > d/f; echo mine > own; echo mine > mode", cwd=backing)
    job = start_job(1, "--allow-other", "--backing", backing, "--timeout", "3s", host=stranger.root)
    stranger.run("ls", "-lR", job.mounts[0] / "d", job.mounts[0] / "own", job.mounts[0] / "mode")
    stranger.run("sh", "-ec", "mv d moved; ln -s closed d; ln -sf secret own; ln -sf secret mode", cwd=backing)
    done = stranger.run("sh", "-c", "cat d/f own; echo new > d/new; echo new > d/f; chmod 666 mode; rm d/f",
                        cwd=job.mounts[0], status=None)
    job.stagectl("flush", job.mounts[0], status=None)
    job.stagectl("down", job.mounts[0], "--force", "--discard", status=None)
    assert "data" not in done.stdout and oct((backing / "secret").stat().st_mode) == "0o100600"
    assert [(path.name, path.read_text()) for path in (backing / "closed").iterdir()] == [("f", "data")]


def test_a_cache_reads_no_file_of_roots_that_is_swapped_in(stranger, backing, start_job):
    """In a directory of their own, a user may rename what they cannot read."""
    stranger.run("sh", "-ec", "mkdir d; printf mine > d/own", cwd=backing)
    (backing / "secret").rename(backing / "d/secret")
    stamp = (backing / "d/secret").stat().st_mtime_ns
    os.utime(backing / "d/own", ns=(stamp, stamp))
    job = start_job(1, "--allow-other", "--backing", backing, host=stranger.root)
    stranger.run("ls", "-l", job.mounts[0] / "d/own")
    stranger.run("mv", "-f", "secret", "own", cwd=backing / "d")
    assert "data" not in stranger.run("cat", job.mounts[0] / "d/own", status=None).stdout


@pytest.mark.parametrize("act", ["echo new > new", "rm f", "chmod 777 .", "mv f ../taken", "cat g", "ls"])
def test_a_cache_uses_no_directory_of_roots_that_is_swapped_in(stranger, backing, start_job, act):
    stranger.run("sh", "-ec", "mkdir -p own/d; printf mine > own/d/f", cwd=backing)
    closed = (backing / "closed").rename(backing / "own/closed")
    (closed / "g").write_text("data")
    before = snapshot(closed), closed.stat().st_mode
    job = start_job(1, "--allow-other", "--backing", backing, "--timeout", "3s", host=stranger.root)
    stranger.run("ls", "-l", job.mounts[0] / "own/d/f")
    stranger.run("sh", "-ec", "mv d moved; mv closed d", cwd=backing / "own")
    done = stranger.run("sh", "-c", act, cwd=job.mounts[0] / "own/d", status=None)
    job.stagectl("flush", job.mounts[0], status=None)
    job.stagectl("down", job.mounts[0], "--force", "--discard", status=None)
    closed = backing / "own/d"
    found = {name: what for name, what in snapshot(closed).items() if not name.startswith(".stagefs-")}
    assert "data" not in done.stdout and "g" not in done.stdout and (found, closed.stat().st_mode) == before


@pytest.fixture
def forged_store(stranger, start_job, scratch):
    """A store of the stranger's, which claims that its files are root's."""
    job = start_job(1)
    (job.mounts[0] / "d").mkdir()
    (job.mounts[0] / "d").chmod(0o777)
    shutil.copy("/usr/bin/id", job.mounts[0] / "id")
    (job.mounts[0] / "id").chmod(0o6755)
    os.mknod(job.mounts[0] / "device", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    os.utime(job.mounts[0] / "d", (7, 7))
    job.down("--keep")
    HERE.run("chown", "-R", f"{STRANGER}:{STRANGER}", job.stores[0])
    return job.stores[0]


def test_root_rescues_nothing_that_the_stores_owner_could_not_make(forged_store, scratch):
    HERE.stagectl("rescue", forged_store, scratch / "saved", status=1)
    found = {path.name: (path.stat().st_uid, path.stat().st_gid, oct(stat.S_IMODE(path.stat().st_mode)))
             for path in (scratch / "saved").iterdir()}
    assert found == {"d": (STRANGER, STRANGER, "0o777"), "id": (STRANGER, STRANGER, "0o755")}


def test_root_rescues_over_nothing_of_other_users(forged_store, scratch):
    saved = scratch / "saved"
    (saved / "d").mkdir(0o700, parents=True)
    (saved / "id").write_text("root's")
    before = snapshot(saved), (saved / "d").stat().st_uid, (saved / "d").stat().st_mode
    HERE.stagectl("rescue", forged_store, saved, status=1)
    assert (snapshot(saved), (saved / "d").stat().st_uid, (saved / "d").stat().st_mode) == before


def test_root_can_repeat_a_rescue_for_another_user(forged_store, scratch):
    first, second = (HERE.stagectl("rescue", forged_store, scratch / "saved", status=1).stdout for _ in range(2))
    assert first == second and first.count("failed:") == 1


@pytest.mark.slow
def test_a_rescue_follows_no_link_that_is_swapped_in(forged_store, stranger, scratch):
    saved, precious = public_directory(scratch / "saved"), scratch / "precious"
    precious.mkdir(0o700)
    # A directory's mode is set right after its times.
    rescue = HERE.start("strace", "-f", "-o", "/dev/null", "-e", "inject=utimensat:delay_exit=1000000",
                        HERE.programs["stagectl"], "rescue", forged_store, saved,
                        env={"ASAN_OPTIONS": f"{os.environ['ASAN_OPTIONS']}:detect_leaks=0"})
    wait_until(lambda: (saved / "d").exists() and (saved / "d").stat().st_mtime == 7, "it has its times", 30)
    stranger.run("sh", "-ec", f"mv d moved; ln -s {precious} d", cwd=saved)
    assert rescue.wait() == 1 and stat.S_IMODE(precious.stat().st_mode) == 0o700


def test_the_preload_library_takes_grants_from_its_own_users_mounts_alone(plain_user, stranger, start_job, scratch):
    """Whoever serves a mount chooses the file that a grant names, and root could open any."""
    (scratch / "fuse.conf").write_text("user_allow_other\n")
    stranger.root.run("mount", "--bind", scratch / "fuse.conf", "/etc/fuse.conf")
    job = start_job(1, "--allow-other", host=plain_user)
    for number, (host, has_grant) in enumerate(((plain_user, True), (stranger.root, False), (stranger, False))):
        # A small file, or one that has been read, would be left to the kernel's cache.
        plain_user.run("sh", "-c", f"yes data | head -c 4M > {job.mounts[0]}/{number}")
        words = ["exec", PYTHON, "-c", USE, job.mounts[0] / str(number)]
        assert (str(job.stores[0]) in host.stagectl(*words, cwd="/").stdout) == has_grant
