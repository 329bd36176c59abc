"""Running in place in a directory on NFS, with and without fusermount3."""

import pytest

pytestmark = pytest.mark.slow

# `on` is setuid, and so is not for the command. This is a launcher's daemon on n2, which takes the environment along.
LAUNCHER = """
    mkfifo $LOCAL/go $LOCAL/done
    on n2 sh -c 'read -r _ <$LOCAL/go; . $LOCAL/settings; cd $NFS; ./env/bin/rank; echo $? >$LOCAL/done' &"""
# n1 has the helper, and n2 has not.
START = 'test $1 = n1 && shift && exec "$@"; shift; exec setpriv --no-new-privs "$@"'
RANK = r"""#!$NFS/env/bin/sh -e
test ! -e $NFS/STOP; cp $NFS/link/input $NFS/link/result.\$(hostname); touch $LOCAL/ready.\$(hostname)
until test -e $NFS/STOP; do sleep 0.2; done"""
SCRIPT = """
    cp $SAMPLES/medium2 $NFS/work/input; rm $NFS/obsolete
    export -p >$LOCAL/settings; echo >$LOCAL/go; $NFS/env/bin/rank; test $(cat $LOCAL/done) = 0
    test $(stat -f -c %T $NFS) != nfs; cmp work/result.n1 work/result.n2"""


@pytest.mark.parametrize("nfs", ["3"], indirect=True)
def test_a_script_of_absolute_paths_is_stopped_from_outside_and_leaves_its_results(nfs):
    nfs.n1(f"""cd $NFS; mkdir -p env/bin work; cp /usr/bin/sh env/bin; ln -s $NFS/work link
        cp $SAMPLES/medium1 work/input; touch obsolete
        cat >env/bin/rank <<END\n{RANK}\nEND
        chmod +x env/bin/rank; echo '{START}' >$LOCAL/start; {LAUNCHER}
        (until test -e $LOCAL/ready.n1 -a -e $LOCAL/ready.n2; do sleep 0.2; done; touch $NFS/STOP) &
        stagectl run --hosts n1,n2 --launcher "on {{host}} sh $LOCAL/start {{host}}" --store $STORE \\
            --timeout 60s --start-timeout 120s --backing $NFS -- stagectl exec sh -ec '{SCRIPT}'""")
    assert nfs.names() == ["STOP", "env/bin/rank", "env/bin/sh", "link", "work/input", "work/result.n1",
                           "work/result.n2"]
    nfs.server("for file in $NFS/work/*; do cmp $file $SAMPLES/medium2; done")
