"""up and down in real Slurm jobs, as a plain user."""

import json

import pytest

pytestmark = pytest.mark.slow


def test_one_step_leaves_the_application_everything_and_lives_until_down(make_site):
    site = make_site("slurm")
    job = site.submit(f"""set -e
        export SRUN_CPUS_PER_TASK=2 SLURM_LABELIO=1 SLURM_EXPORT_ENV=NONE
        SLURM_NTASKS_PER_TRES=2 SLURM_SRUN_MULTI=1 SLURM_THREADS_PER_CORE=4 SLURM_TASK_PROLOG=/bin/false \\
            SLURM_GRES_FLAGS=enforce-binding SLURM_BCAST=/nonexistent/ SRUN_OUTPUT=none SRUN_INPUT=none \\
            stagectl up --mount /tmp/bb --store {site.cluster.disk}
        unset SLURM_LABELIO SLURM_EXPORT_ENV
        stagectl status --json > status.json
        squeue -s -h -o %j | sort | xargs
        timeout 20 srun --exact sh -c 'echo $SLURMD_NODENAME > /tmp/bb/$SLURM_PROCID'
        cat /tmp/bb/* | xargs
        stagectl out /tmp/bb results
        stagectl down
        srun -N3 -n3 test ! -e /tmp/bb""", "--ntasks-per-node=2", "--cpus-per-task=2", "--mem-per-cpu=250")
    assert job.wait() == ("COMPLETED", 0)
    assert job.output().splitlines()[:2] == ["batch stagefsd", "n1 n1 n2 n2 n3 n3"]
    nodes = json.loads((site.home / "status.json").read_text())["nodes"]
    assert [node["host"] for node in nodes] == ["n1", "n2", "n3"]
    assert (site.home / "results/5").read_text() == "n3\n"
    site.assert_clean()


def test_two_jobs_share_nodes_and_one_saves_its_results_after_signals(make_site):
    site = make_site("slurm")
    script = f"""
        stagectl up --mount '/tmp/bb{{job}}' --store {site.cluster.disk} $OPTIONS || exit
        bb=/tmp/bb$SLURM_JOB_ID
        trap 'stagectl out $bb saved$SLURM_JOB_ID && stagectl down; exit' TERM
        srun -N1 -n1 -w n3 sh -c "echo $SLURM_JOB_ID > $bb/id"
        echo ready
        until [ -e finish ]; do sleep 0.1; done
        cat $bb/id && stagectl down --discard"""
    first, second = site.submit(f"OPTIONS='--fan-out 2'{script}"), site.submit(f"OPTIONS='--hosts n3,n1'{script}")
    first.await_output("ready")
    second.await_output("ready")
    site.login.run("scancel", "--signal=USR1", first.id)
    site.login.run("scancel", first.id)
    assert first.wait()[0] == "CANCELLED"
    assert (site.home / f"saved{first.id}/id").read_text() == f"{first.id}\n"
    (site.home / "finish").touch()
    assert second.wait() == ("COMPLETED", 0) and second.output().splitlines()[:2] == ["ready", second.id]
    site.assert_clean()


def test_from_the_login_node_with_a_failed_start_and_a_dead_daemon(make_site):
    site = make_site("slurm")
    disk = site.cluster.disk
    for node in site.nodes[:2]:
        node.mkdir(disk / "store")
    (site.home / "input").write_text("data\n")
    done = site.login.run("salloc", "--quiet", "--nodes=3", "bash", "-ec", f"""
        stagectl up --mount /tmp/bb --store {disk}/store && exit 9
        srun rm -df {disk}/store
        stagectl up --mount /tmp/bb --store {disk}
        stagectl in input /tmp/bb/input
        srun cat /tmp/bb/input
        kill -9 $(stagectl status --json | python3 -c 'import json; print(json.load(open(0))["nodes"][2]["pid"])')
        stagectl status --json > status.json || true
        stagectl down --discard""")
    assert f"node 2 (n3): cannot use the store {disk}/store" in done.stderr
    assert done.stdout.count("data\n") == 3
    nodes = json.loads((site.home / "status.json").read_text())["nodes"]
    assert [node["state"] for node in nodes] == ["up", "up", "down"]
    site.assert_clean()


def test_a_resume_in_another_order_and_a_restart_of_the_batch_hosts_node(make_site):
    site = make_site("slurm")
    job = site.submit(f"""set -e
        up="stagectl up --mount /tmp/bb --store {site.cluster.disk} --layout stripe"
        $up
        head -c 3M /dev/urandom | tee data > /tmp/bb/data
        stagectl down --keep
        $up --resume --hosts n3,n1,n2
        kill -9 $(stagectl status | awk '$1 == 0 {{print $4}}')
        stagectl status > status || grep Nodes: status
        $up --resume
        srun cmp data /tmp/bb/data
        stagectl down --discard""")
    assert job.wait() == ("COMPLETED", 0)
    assert "Nodes: 2 of 3 up" in job.output() and "restarted node 0 (n1)" in job.output()
    site.assert_clean()
