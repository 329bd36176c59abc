"""--backing with a directory on NFS."""

import pytest

pytestmark = pytest.mark.slow


def test_each_version_of_a_file_with_a_piece_on_each_node_arrives(nfs):
    nfs.up("--backing $NFS")
    for version in (1, 2, 3):
        nfs.n1(f"spread large{version} $BB/large; on n2 cp $SAMPLES/small{version} $BB/small; stagectl flush $BB")
        nfs.assert_holds({"large": f"large{version}", "small": f"small{version}"})
    assert nfs.status()["backing"]["conflict_count"] == 0
    nfs.n1("stagectl down $BB")


def test_a_node_reads_files_that_another_has_renamed(nfs):
    nfs.n1("mkdir $NFS/d; cp $SAMPLES/medium1 $NFS/d/cur; cp $SAMPLES/medium2 $NFS/d/new")
    nfs.up("--backing $NFS")
    nfs.n2("cmp -n 1000 $BB/d/cur $SAMPLES/medium1")
    nfs.n1("cd $BB/d; mv cur old; mv new cur; stagectl flush $BB")
    nfs.n2("cmp $BB/d/cur $SAMPLES/medium2; cmp $BB/d/old $SAMPLES/medium1")
    nfs.assert_holds({"d/cur": "medium2", "d/old": "medium1"})


def test_a_node_reads_and_writes_in_directories_that_another_has_renamed(nfs):
    nfs.n1("mkdir $NFS/cur $NFS/new; cp $SAMPLES/medium1 $NFS/cur/f; cp $SAMPLES/medium2 $NFS/new/f")
    nfs.up("--backing $NFS")
    nfs.n2("cmp -n 1000 $BB/cur/f $SAMPLES/medium1")
    nfs.n1("cd $BB; mv cur old; mv new cur; stagectl flush $BB")
    nfs.n2("""
        cmp $BB/cur/f $SAMPLES/medium2; cmp $BB/old/f $SAMPLES/medium1
        cp $SAMPLES/medium3 $BB/cur/g; stagectl flush $BB""")
    nfs.assert_holds({"cur/f": "medium2", "cur/g": "medium3", "old/f": "medium1"})


def test_a_change_to_a_part_of_a_file_keeps_the_rest(nfs):
    nfs.n1("cp $SAMPLES/large1 $NFS/f; cp $SAMPLES/large1 $LOCAL/f")
    nfs.up("--backing $NFS")
    for version, host in ((1, nfs.n2), (2, nfs.n1), (3, nfs.n2)):
        host(f"""
            for f in $BB/f $LOCAL/f; do
                dd if=$SAMPLES/small{version} of=$f bs=5M seek={version} conv=notrunc status=none
            done
            stagectl flush $BB""")
        nfs.server("cmp $NFS/f $LOCAL/f")
    assert nfs.names() == ["f"]


def test_what_was_evicted_is_read_back_in_its_latest_version(nfs):
    nfs.up("--backing $NFS --capacity 8M")
    for version in (1, 2):
        nfs.n1(f"spread large{version} $BB/f; stagectl flush $BB; on n2 cmp $BB/f $SAMPLES/large{version}")
    nfs.assert_holds({"f": "large2"})


def test_an_edit_that_the_clients_have_not_seen_is_kept(nfs):
    nfs.n1("cp $SAMPLES/small1 $NFS/f")
    nfs.up("--backing $NFS")
    nfs.n2("cmp $BB/f $SAMPLES/small1")
    nfs.server("cp $SAMPLES/small2 $NFS/f")
    nfs.n2("cp $SAMPLES/small3 $BB/f; stagectl flush $BB")
    nfs.server("cmp $NFS/f $SAMPLES/small3; cmp $NFS/f.conflict-* $SAMPLES/small2")


def test_write_back_goes_on_after_killed_daemons(nfs):
    nfs.up("--backing $NFS")
    nfs.n1("spread large1 $BB/f; stagectl flush $BB; spread large2 $BB/f")
    nfs.kill_daemons()
    nfs.server("cmp -s $NFS/f $SAMPLES/large1 || cmp -s $NFS/f $SAMPLES/large2 || cmp -n 16M $NFS/f $SAMPLES/large2")
    nfs.up("--backing $NFS --resume")
    nfs.n1("stagectl down $BB")
    nfs.assert_holds({"f": "large2"})


def test_a_node_tells_files_with_equal_sizes_and_times_apart(nfs):
    nfs.server("""
        mkdir $NFS/cur $NFS/new; cd $NFS; head -c 3M $SAMPLES/large1 > cur/f; head -c 3M $SAMPLES/large2 > new/f
        until [ "`stat -c %y%z cur/f`" = "`stat -c %y%z new/f`" ]; do touch -d @1000 cur/f new/f; done""")
    nfs.up("--backing $NFS")
    nfs.n2("cmp -n 1000 $BB/cur/f $SAMPLES/large1")
    nfs.n1("cd $BB; mv cur old; mv new cur; stagectl flush $BB")
    nfs.n2("cmp -n 3M $BB/cur/f $SAMPLES/large2")


def test_down_writes_again_what_was_removed_at_the_server(nfs):
    nfs.up("--backing $NFS")
    nfs.n1("spread large1 $BB/f; cp $SAMPLES/small1 $BB/stays; stagectl flush $BB")
    nfs.server("rm $NFS/f")
    nfs.n1("stagectl down $BB")
    nfs.assert_holds({"f": "large1", "stays": "small1"})


def test_a_job_is_steered_from_the_server_and_appends_in_place(nfs):
    nfs.server("echo old > $NFS/control; cp $SAMPLES/large1 $NFS/f; ln $NFS/f $NFS/link")
    nfs.up("--backing $NFS")
    nfs.n2("cat $BB/control; test ! -e $BB/STOP; echo more >> $BB/f; stagectl flush $BB")
    nfs.server("echo more | cat $SAMPLES/large1 - | cmp - $NFS/link; echo new > $NFS/control; touch $NFS/STOP")
    nfs.n2("until test -e $BB/STOP && grep -q new $BB/control; do sleep 0.2; done")
    assert nfs.status()["backing"]["conflict_count"] == 0
