"""`rescue` to NFS, with each host writing its own bytes."""

import pytest

pytestmark = pytest.mark.slow

RESCUE = "stagectl rescue --hosts n1,n2 --launcher 'on {host}' --start-timeout 120s"
WRITE = """
    mkdir -p $BB/d; spread large{0} $BB/d/large; on n2 cp $SAMPLES/small{0} $BB/small
    test -e $BB/link || ln $BB/d/large $BB/link"""


def holding(version, top=""):
    return {f"{top}d/large": f"large{version}", f"{top}link": f"large{version}", f"{top}small": f"small{version}"}


def test_the_stores_of_killed_daemons_are_saved_and_a_repeat_changes_nothing(nfs):
    nfs.up()
    nfs.n1(WRITE.format(1))
    nfs.kill_daemons()
    for host in (nfs.n1, nfs.n2):
        host(f"{RESCUE} $STORE $NFS")
        nfs.assert_holds(holding(1))
        nfs.server("test $NFS/link -ef $NFS/d/large")


def test_a_later_rescue_goes_to_the_directory_that_has_the_name_now(nfs):
    for version, resume in ((1, ""), (2, "--resume")):
        nfs.up(resume)
        nfs.n1(f"{WRITE.format(version)}; stagectl down $BB --keep; {RESCUE} $STORE $NFS/saved")
        nfs.n1(f"mv $NFS/saved $NFS/{version}")
    nfs.assert_holds(holding(1, "1/") | holding(2, "2/"))


def test_a_newer_file_at_the_target_is_kept(nfs):
    nfs.up()
    nfs.n1("cp $SAMPLES/small1 $BB/f; stagectl down $BB --keep; test ! -e $NFS/f")
    nfs.server("cp $SAMPLES/small2 $NFS/f")
    nfs.n1(f"{RESCUE} $STORE $NFS")
    nfs.assert_keeps("small1", "small2")
