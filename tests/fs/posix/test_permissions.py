"""Modes bind a user without privileges, on every node."""

import os
import stat

import pytest

# Each line must succeed; a line that starts with `denied` must be refused. $a and $b are two nodes' mounts.
SCRIPT = r"""
a=$1 b=$2
denied() { if message=$("$@" 2>&1); then exit 1; fi; case $message in *denied*|*"not permitted"*) ;; *) exit 2;; esac; }
write() { (echo more >> "$1"); }

echo text > $a/f
cat $b/f
chmod 200 $a/f
denied cat $b/f
write $b/f
chmod 400 $b/f
denied write $a/f
denied truncate -s 0 $a/f
denied $a/f
denied chown 0 $b/f

mkdir $a/d
touch $b/d/inside
chmod 500 $a/d
denied touch $b/d/new
denied rm -f $b/d/inside
denied mv $b/d/inside $b/outside
chmod 300 $a/d
denied ls $b/d
stat $b/d/inside
chmod 600 $a/d
denied stat $b/d/inside
chmod 700 $b/d
rm -r $a/d

(umask 777; echo 'a descriptor keeps the rights that it was opened with' > $a/sealed)
test "$(stat -c '%a %s %u %g' $b/sealed)" = "0 54 $(id -u) $(id -g)"

echo x > $a/setuid
chmod 6755 $a/setuid
write $b/setuid
test "$(stat -c %a $a/setuid)" = 755
chmod 6755 $a/setuid
truncate -s 1 $b/setuid
test "$(stat -c %a $a/setuid)" = 755
exec 3>> $b/setuid
echo before >&3
chmod 6755 $a/setuid
echo after >&3
test "$(stat -c %a $a/setuid)" = 755
"""


@pytest.mark.parametrize("layout", ["auto", "local", "stripe"])
def test_modes_bind_a_plain_user(plain_user, start_job, layout):
    job = start_job(2, "--layout", layout, host=plain_user)
    plain_user.run("sh", "-exc", SCRIPT, "sh", *job.mounts, env={"LC_ALL": "C"})


@pytest.mark.root("to give files away")
def test_owners_change_and_a_setgid_directory_passes_on_its_group(dirs):
    (dirs[0] / "d").mkdir()
    os.chown(dirs[1] / "d", 1234, 5678)
    os.chmod(dirs[1] / "d", 0o2775)
    (dirs[2] / "d/f").touch()
    (dirs[2] / "d/sub").mkdir()
    owners = [(info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode))
              for info in (os.stat(dirs[0] / name) for name in ("d", "d/f", "d/sub"))]
    assert owners == [(1234, 5678, 0o2775), (0, 5678, 0o644), (0, 5678, 0o2755)]
    os.chmod(dirs[0] / "d/f", 0o6755)
    os.chown(dirs[1] / "d/f", 1234, -1)
    assert stat.S_IMODE(os.stat(dirs[2] / "d/f").st_mode) == 0o755
