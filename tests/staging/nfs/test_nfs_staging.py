"""`in`, `out` and `run` with NFS at the other end, where each client has its own idea of names, sizes and content."""

import pytest

pytestmark = pytest.mark.slow


def test_the_clients_really_cache(nfs):
    nfs.n1("echo old >$NFS/f")
    assert nfs.n2("stat -c %s $NFS/f; on n1 sh -c 'echo longer >>$NFS/f'; stat --cached=always -c %s $NFS/f"
                  ).stdout.split() == ["4", "4"]
    assert nfs.n1("id -u; id -G; stat -f -c %T $NFS").stdout.split() == ["1000", "1000", "2000", "nfs"]


@pytest.mark.parametrize("options", ["--atomic", "--verify --backup"])
def test_a_repeated_out_of_a_file_with_a_piece_on_each_node(nfs, options):
    nfs.up()
    for version in (1, 2, 3):
        nfs.n1(f"mkdir -p $BB/d; spread large{version} $BB/d/f; stagectl out {options} $BB $NFS")
        previous = {"d/f.prev": f"large{version - 1}"} if "--backup" in options and version > 1 else {}
        nfs.assert_holds({"d/f": f"large{version}", **previous})


def test_a_repeated_out_while_the_nodes_take_turns(nfs):
    nfs.up()
    for version, host in ((1, nfs.n2), (2, nfs.n1), (3, nfs.n2)):
        host(f"""
            mkdir -p $BB/d
            for size in small medium large; do cp $SAMPLES/${{size}}{version} $BB/d/$size; done
            stagectl out --verify $BB/d $NFS""")
        nfs.assert_holds({size: f"{size}{version}" for size in ("small", "medium", "large")})


def test_two_jobs_stage_out_to_one_name(nfs):
    for version in (1, 2):
        nfs.up()
        nfs.n1(f"spread large{version} $BB/f; stagectl out --verify --backup $BB/f $NFS/f; stagectl down $BB")
    nfs.assert_holds({"f": "large2", "f.prev": "large1"})


@pytest.mark.parametrize("change", ["cp $SAMPLES/$1 $NFS/$2", "cp $SAMPLES/$1 $NFS/new; mv $NFS/new $NFS/$2"],
                         ids=["rewritten", "replaced"])
def test_a_repeated_in_reads_the_new_version_on_every_node(nfs, change):
    nfs.up()
    for version in (1, 2):
        nfs.n1(f"""
            change() {{ {change}; }}
            for size in small medium large; do change ${{size}}{version} $size; done
            stagectl in --verify $NFS $BB/spread
            stagectl in --place node:1 $NFS $BB/far
            for size in small medium large; do
                cmp $BB/spread/$size $SAMPLES/${{size}}{version}
                cmp $BB/far/$size $SAMPLES/${{size}}{version}
            done""")


def test_a_target_directory_that_was_replaced_gets_every_piece(nfs):
    nfs.up()
    nfs.n1("""
        mkdir $BB/d; spread large1 $BB/d/large; on n2 cp $SAMPLES/small1 $BB/d/small
        stagectl out $BB/d $NFS/d
        mv $NFS/d $NFS/old
        spread large2 $BB/d/large; on n2 cp $SAMPLES/small2 $BB/d/small
        stagectl out --verify $BB/d $NFS/d""")
    nfs.assert_holds({"old/large": "large1", "old/small": "small1", "d/large": "large2", "d/small": "small2"})


def test_hard_links_stay_one_file_through_repeated_transfers(nfs):
    nfs.up()
    nfs.n1("mkdir $BB/a; on n2 mkdir $BB/b; touch $BB/a/large $BB/a/small; ln $BB/a/large $BB/a/small $BB/b")
    for version in (1, 2):
        nfs.n1(f"""
            spread large{version} $BB/a/large; on n2 cp $SAMPLES/small{version} $BB/b/small
            stagectl out --verify $BB $NFS""")
        nfs.assert_holds({f"{top}/{size}": f"{size}{version}" for top in "ab" for size in ("small", "large")})
        nfs.server("test $NFS/a/large -ef $NFS/b/large; test $NFS/a/small -ef $NFS/b/small")
    nfs.n2("stagectl in $NFS $BB/back; cd $BB/back; test a/large -ef b/large; cmp b/large $SAMPLES/large2")


def test_an_edit_that_the_clients_have_not_seen_is_kept(nfs):
    nfs.up()
    nfs.n2("cp $SAMPLES/small1 $BB/f; stagectl out $BB/f $NFS/f; ls -l $NFS; on n1 ls -l $NFS")
    nfs.server("cp $SAMPLES/small2 $NFS/f")
    nfs.n2("cp $SAMPLES/small3 $BB/f; stagectl out $BB/f $NFS/f")
    nfs.assert_keeps("small2", "small3")


def test_a_new_file_that_the_clients_have_not_seen_is_kept(nfs):
    nfs.up()
    nfs.n2("cp $SAMPLES/small1 $BB/f; test ! -e $NFS/f; on n1 test ! -e $NFS/f")
    nfs.server("cp $SAMPLES/small2 $NFS/f")
    nfs.n2("stagectl out $BB $NFS")
    nfs.assert_keeps("small1", "small2")


def test_a_round_trip_keeps_times_modes_and_groups(nfs):
    nfs.n1("""
        chgrp project $NFS; chmod 2770 $NFS
        cp $SAMPLES/large1 $NFS/large; cp $SAMPLES/small1 $NFS/small; chmod 640 $NFS/large; chmod 600 $NFS/small""")
    nfs.run("--in $NFS $BB --out $BB $NFS", """
        cp $SAMPLES/large2 $BB/large; on n2 cp $SAMPLES/small2 $BB/small
        mkdir $BB/d; on n2 cp $SAMPLES/small3 $BB/d/new
        touch -m -d @1000000000.25 $BB/large $BB/small $BB/d/new""")
    nfs.assert_holds({"large": "large2", "small": "small2", "d/new": "small3"})
    assert nfs.server("cd $NFS; stat -c '%n %a %G' . d large small d/new").stdout.splitlines() == [
        ". 2770 project", "d 2755 project", "large 640 project", "small 600 project", "d/new 644 project"]
    assert set(nfs.server("cd $NFS; stat -c %.2Y large small d/new").stdout.split()) == {"1000000000.25"}


def test_acls_are_kept_and_inherited(nfs):
    nfs.server("""
        cd $NFS; cp $SAMPLES/small1 small; cp $SAMPLES/medium1 large; chmod 600 small large; mkdir new twin
        setfacl -m u:4242:r small large; setfacl -d -m u:4242:rwx,o::--- new twin""")
    show = "getfacl --omit-header --numeric"
    before = nfs.server(f"cd $NFS; {show} small large").stdout
    make = "mkdir d; cp $SAMPLES/small1 d/small; cat $SAMPLES/medium1 >large"
    nfs.n1(f"cd $NFS/twin; {make}")
    nfs.run("--in $NFS/small $NFS/large $BB --out $BB $NFS --out $BB/small $BB/large $NFS/copy", f"""
        cd $BB; stat -c %a small | grep -x 600; echo more | tee -a small >>large; mkdir new; cd new; {make}""")
    assert [nfs.server(f"cd $NFS/{place}; {show} small large").stdout for place in (".", "copy")] == [before] * 2
    assert len({nfs.server(f"cd $NFS/{place}; {show} d d/small large").stdout for place in ("new", "twin")}) == 1


def test_early_passes_rename_and_take_back_what_another_client_has_copied(nfs):
    nfs.server("cp $SAMPLES/small1 $NFS/restart; cp $SAMPLES/small1 $NFS/removed")
    nfs.run("--in $NFS $BB --out $BB $NFS --every 200ms", """
        arrives() { until on server cmp -s $SAMPLES/$1 $NFS/$2; do sleep 0.2; done; }
        for n in 2 3; do
            on n2 sh -ec "cd $BB; cp $SAMPLES/small$n removed; cp $SAMPLES/medium$n restart
                          mkdir step$n; cp $SAMPLES/small$n step$n/data"
            arrives medium$n restart
            arrives small$n step$n/data
        done
        rm -r $BB/step2 $BB/removed""")
    nfs.assert_holds({"restart": "medium3", "removed": "small1", "step3/data": "small3"})
    nfs.server("[ ! -e $NFS/step2 ]")
