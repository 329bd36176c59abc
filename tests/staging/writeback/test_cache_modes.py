"""--backing for a plain user: a mode that shuts the owner out of the backing directory costs the mount no data."""

from harness.files import MIB, assert_same
from harness.job import Job
from harness.staging import big

FOUND = """
cp input log; head -c 1048576 input > whole; chmod 200 log whole
mkdir unlisted; cp input unlisted/h; chmod 0 unlisted
"""

# push_out leaves the data in the backing directory alone.
SCRIPT = """
push_out() { stagectl flush .; cat filler > /dev/null; }
cp input f; exec 3< f; chmod 0 f
echo small > s; exec 4< s; chmod 0 s
mkdir -p d/e; cp input d/e/g; exec 5< d/e/g; chmod 0 d/e d
cp input w; stagectl flush w; chmod 200 w
chmod 700 unlisted
push_out
cmp - input <&3; test "$(cat <&4)" = small; cmp - input <&5; cmp unlisted/h input
for name in w log whole; do echo more >> $name; done
chmod 0 unlisted; chmod 300 .
"""


def test_what_may_not_be_read_there_can_be_read_here(plain_user):
    home, data = plain_user.mkdir(plain_user.home / "home"), big(MIB + 5)
    (home / "input").write_bytes(data)
    (home / "filler").write_bytes(big(8 * MIB))
    plain_user.run("sh", "-ec", FOUND, cwd=home)
    job = Job(plain_user.home / "job", 1, ["--backing", home, "--capacity", "4M"], host=plain_user)
    try:
        job.up()
        plain_user.run("sh", "-xec", SCRIPT, cwd=job.mounts[0],
                       env={"PATH": f"{plain_user.programs['stagectl'].parent}:/usr/bin:/bin"})
        assert job.status()["backing"]["conflict_count"] == 0
        job.down()
    finally:
        job.close()
    modes = plain_user.run("sh", "-ec", "stat -c %a . f s d w log whole unlisted; chmod 700 . d; stat -c %a d/e;"
                           "chmod -R u+rwX f s d w log whole unlisted", cwd=home).stdout
    assert modes.split() == ["300", "0", "0", "0", "200", "200", "200", "0", "0"]
    for name, old in {"w": data, "log": data, "whole": data[:MIB]}.items():
        assert_same((home / name).read_bytes(), old + b"more\n", name)
