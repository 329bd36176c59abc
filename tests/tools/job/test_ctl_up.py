"""`up` on one host: what it sets up, and that each failure gives one message and leaves nothing."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import leftovers
from harness.host import HERE, run, stagectl, wait_until
from harness.namespaces import Namespace
from harness.signals import kill
from harness.stagectl import daemons, one_message, records, run_processes, script, tree


def test_a_mount_alone_is_a_job_on_the_temporary_directory(scratch, store, up):
    done = up("a/b/mnt/", cwd=scratch, env={"SLURM_TMPDIR": scratch / "missing", "TMPDIR": store})
    mount = scratch / "a/b/mnt"
    assert done.stdout == "" and list(leftovers.mounts(scratch)) == [mount]
    (mount / "f").write_text("data")
    [folder] = store.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    [node] = json.loads(stagectl("status", mount, "--json").stdout)["nodes"]
    assert (node["store"], node["mount"]) == (str(folder), str(mount))
    assert os.readlink(f"/proc/{node['pid']}/cwd") == "/"
    stagectl("down", "--discard", mount)
    wait_until(lambda: not daemons(), "the daemon has gone", 1)
    assert tree(scratch) == ["store"] and not records(scratch)


def test_down_removes_only_what_the_job_made(scratch, store, up):
    (scratch / "old/1").mkdir(parents=True)
    (store / "other").write_text("x")
    up(scratch / "old/{node}/x/y", "--nodes", 4, "--store", store)
    up(scratch / "new/x/y/{node}", "--nodes", 4, "--store", store)
    stagectl("down", scratch / "old/3/x/y")
    stagectl("down", scratch / "new/x/y/2")
    assert tree(scratch) == ["old", "old/1", "store", "store/other"]


def test_no_descriptor_of_the_callers_is_kept(scratch, store, cleanup):
    cleanup.callback(stagectl, "down", scratch / "m")
    line = 'echo "[$("$0" up --mount "$1" --store "$2" 3>&1 9>&1 2>/dev/null <&-)]"'
    assert run("sh", "-c", line, HERE.programs["stagectl"], scratch / "m", store).stdout == "[]\n"


def test_a_job_on_one_host_listens_on_loopback_only(start_job):
    job = start_job(2)
    sockets = {os.readlink(fd) for pid in job.pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = leftovers.proc_file("self", "net/tcp") + leftovers.proc_file("self", "net/tcp6")
    rows = [line.split() for line in tables.splitlines()]
    assert [row[1][:9] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets] == ["0100007F:"] * 2


def test_odd_names(scratch, up):
    name = os.fsdecode(b"a b\t'\"\\$x\n\xff\xc3\xa9")
    mount, store = scratch / f"m{name}", scratch / f"s{name}"
    store.mkdir()
    up(mount, "--store", store)
    (mount / name).write_text("data")
    assert json.loads(stagectl("status", mount, "--json").stdout)["nodes"][0]["mount"] == str(mount)
    assert json.loads(stagectl("where", mount / name, "--json").stdout)[0]["path"] == str(mount / name)
    command = stagectl("down", mount, "--keep").stderr.partition("run:\n")[2]
    run("sh", "-c", command, env={"PATH": f"{HERE.programs['stagectl'].parent}:{os.environ['PATH']}"})
    assert (mount / name).read_text() == "data"


def test_logs_are_kept_only_on_request(scratch, store, up):
    up(scratch / "m{node}", "--nodes", 2, "--store", store, "--log", scratch / "logs/{node}")
    stagectl("down", scratch / "m0")
    for node in range(2):
        [log] = (scratch / f"logs/{node}").iterdir()
        assert f"is node {node} of 2" in log.read_text() and "removed the store" in log.read_text()
    assert tree(store) == []


@pytest.mark.parametrize("options, cause", [
    ("--mount full{node}", "full2 is not empty"),
    ("--mount file{node}", "file2 is a file"),
    ("--mount file{node}/m", "Not a directory"),
    ("--store s{node}", "s2: No such file"),
    ("--store file{node}", "not a directory"),
    ("--store /proc", "cannot write to the store /proc"),
    ("--mount s{node} --store s{node}", "inside the mount point"),
    ("--log new/m{node}/log", "inside the mount point"),
    ("--log file2", "cannot write the log"),
    ("--network nosuch0", "no address on the network nosuch0"),
    ("--resume", "nothing to resume"),
])
def test_a_bad_place_undoes_everything(options, cause, scratch, store):
    for name in ("full2", "s0", "s1", "file0", "file1"):
        (scratch / name).mkdir()
    (scratch / "full2/precious").write_text("x")
    (scratch / "file2").write_text("x")
    before = tree(scratch)
    words = options.split() + ([] if "--store" in options else ["--store", store])
    done = stagectl("up", "--nodes", 3, "--mount", "new/m{node}", *words, status=1, cwd=scratch)
    one_message(done, "stagectl: node ", cause)
    assert tree(scratch) == before and not daemons() and not leftovers.mounts(scratch) and not records(scratch)


def test_a_live_mount_is_refused_and_unharmed(start_job, store):
    job = start_job(1)
    one_message(stagectl("up", "--mount", job.mounts[0], "--store", store, status=1), "busy", "stagectl down")
    one_message(stagectl("up", "--mount", job.mounts[0] / "in", "--store", store, status=1), "inside the StageFS")
    assert os.listdir(job.mounts[0]) == [] and tree(store) == [] and job.status()


def test_of_two_ups_on_one_mount_one_wins(scratch, store, cleanup):
    (scratch / "m").mkdir()
    cleanup.callback(stagectl, "down", "--discard", scratch / "m", status=None)
    for count in [2, 6] * 5:
        words = [HERE.programs["stagectl"], "up", "--mount", scratch / "m", "--store", store]
        racers = [HERE.start(*words, stderr=subprocess.DEVNULL) for _ in range(count)]
        assert sorted(racer.wait() for racer in racers) == [0] + [1] * (count - 1)
        (scratch / "m/f").touch()
        stagectl("down", "--discard", scratch / "m")
        assert tree(scratch) == ["m", "store"] and not leftovers.mounts(scratch)


def test_a_dead_mount_is_cleared_and_its_store_left_alone(plain_user, start_job):
    job = start_job(1, host=plain_user)
    plain_user.run("touch", job.mounts[0] / "old")
    [kept] = job.stores[0].iterdir()
    kill(*job.pids)
    assert "--resume" in job.stagectl("up", *job.options).stderr
    assert plain_user.run("ls", job.mounts[0]).stdout == "" and len(job.mounted()) == 1
    job.down()
    assert list(job.stores[0].iterdir()) == [kept]
    job.up("--resume")
    assert plain_user.run("ls", job.mounts[0]).stdout == "old\n"


@pytest.mark.root("to act as a second user")
@pytest.mark.parametrize("options", [[], ["--allow-other"]])
def test_other_users_get_in_only_on_request(options, start_job):
    mount = start_job(1, *options).mounts[0]
    mount.chmod(0o755)
    for name, mode in [("open", 0o644), ("closed", 0o600)]:
        (mount / name).write_text(name)
        (mount / name).chmod(mode)
    done = run("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "cat", mount / "open", mount / "closed",
               status=1)
    assert done.stdout == ("open" if options else "")


def test_places_that_are_not_the_users(plain_user):
    home = plain_user.home
    one_message(plain_user.stagectl("up", "--mount", home / "m", "--store", "/usr", status=1), "/usr", "--store")
    one_message(plain_user.stagectl("up", "--mount", "/usr/m", "--store", home, status=1), "/usr/m", "--mount")
    assert tree(home) == []


@pytest.mark.root("for a mount namespace")
def test_a_store_in_memory_a_covered_mount_point_and_no_fuse_device(scratch, store, cleanup):
    host = Namespace()
    cleanup.callback(host.close)
    host.run("mount", "-t", "tmpfs", "none", store)
    warnings = host.stagectl("up", "--nodes", 3, "--mount", scratch / "m{node}", "--store", store).stderr
    host.stagectl("down", scratch / "m0")
    assert warnings.count("\n") == 1 and "and 2 more" in warnings and "in memory" in warnings
    one_message(host.stagectl("up", "--mount", store, "--store", scratch, status=1), "busy", "tmpfs")
    host.script([["mount", "-t", "tmpfs", "none", "/dev"], ["mknod", "/dev/null", "c", 1, 3],
                 ["mknod", "/dev/urandom", "c", 1, 9]])
    one_message(host.stagectl("up", "--mount", scratch / "m", "--store", store, status=1), "node 0", "/dev/fuse")


def launched(scratch, store, body, *options):
    """The words of an `up` of hosts a, b and c, whose launcher runs `body` and then the daemon."""
    launcher = script(scratch / "launch", f'host=$1; shift\n{body}\nexec "$@"')
    return ["up", "--hosts", "a,b,c", "--launcher", f"{launcher} {{host}}", "--mount", scratch / "m/{node}",
            "--store", store, *options]


@pytest.mark.parametrize("body, cause", [
    ('echo "cannot resolve $host" >&2; exit 255', 'exit status 255, saying "cannot resolve b"'),
    ("printf 'not allowed'; exit 0", 'exit status 0, saying "not allowed"'),
    ("trap '' TERM; echo Password: >&2; sleep 100", 'no answer in 0.5 s, saying "Password:"'),
    ("yes", "no answer in 0.5 s"),
    ('echo \'@stagefsd {"version": "0.0.1", "pid": 5}\'; exit', "version 0.0.1"),
    # The daemon loses stagectl after it has opened its store; the others have mounted, or are about to.
    ('sed -u "/\\"join\\"/Q" | "$@"; exit 3', "stagefsd ended early"),
])
def test_one_launcher_of_many_fails(body, cause, scratch, store):
    before = run_processes()
    patience = ["--start-timeout", "500ms"] if "no answer" in cause else []
    done = stagectl(*launched(scratch, store, f"if [ $host = b ]; then\n{body}\nfi", *patience), status=1)
    one_message(done, "node 1 (b)", cause)
    assert tree(scratch) == ["launch", "store"] and not leftovers.mounts(scratch)
    wait_until(lambda: run_processes() == before, "all that up started has gone", 2)


def test_a_missing_launcher_and_a_missing_host_file(scratch):
    words = ["up", "--mount", scratch / "m", "--launcher", f"{scratch}/nosuch {{host}}", "--hosts"]
    one_message(stagectl(*words, "a", status=1), "node 0 (a)", "nosuch: No such file")
    one_message(stagectl(*words, f"@{scratch}/hosts", status=1), scratch / "hosts", "No such file")


def test_two_names_for_one_host_cannot_share_a_mount(scratch, store):
    one_message(stagectl(*launched(scratch, store, "", "--mount", scratch / "m"), status=1), "one host", "{node}")
    assert tree(scratch) == ["launch", "store"]


@pytest.mark.medium
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_up_is_undone(number, scratch, store):
    # Host b's "commit" never arrives, so up waits with everything mounted.
    body = '[ $host = b ] && { sed -u "/\\"commit\\"/d" | "$@"; exit; }'
    if number == signal.SIGKILL:
        body = body.replace("[ $host = b ] &&", "")
    process = HERE.start(HERE.programs["stagectl"], *launched(scratch, store, body), stderr=subprocess.DEVNULL,
                         preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: records(scratch), "up has got as far as its record")
    assert len(leftovers.mounts(scratch)) == 3
    process.send_signal(number)
    assert process.wait() == (-number if number == signal.SIGKILL else 1)
    wait_until(lambda: not daemons(), "the daemons have gone")
    stagectl("down", scratch / "m/0", "--discard", status=None)
    assert tree(scratch) == ["launch", "store"] and not leftovers.mounts(scratch) and not records(scratch)


def test_launchers_run_side_by_side_through_banners_and_never_show_the_secret(scratch, store, cleanup):
    (scratch / "hosts").write_bytes(b"\xef\xbb\xbf# mine\r\nc slots=4\r\na:2\r\nc\r\nb\r\n")
    body = f"""
        touch {scratch}/began.$host
        until [ -e {scratch}/began.a ] && [ -e {scratch}/began.b ] && [ -e {scratch}/began.c ]; do sleep 0.01; done
        head -c 200000 /dev/zero >&2; printf 'Welcome\\r\\n@stagefsd {{\\n\\377no line feed'
        tee {scratch}/heard.$host | "$@"; exit"""
    cleanup.callback(stagectl, "down", scratch / "m/0")
    stagectl(*launched(scratch, store, body, "--hosts", f"@{scratch}/hosts", "--log", scratch / "log"))
    nodes = json.loads(stagectl("status", scratch / "m/2", "--json").stdout)["nodes"]
    assert [node["host"] for node in nodes] == ["c", "a", "b"]
    secret = (scratch / "heard.a").read_text().partition('"secret":"')[2].partition('"')[0]
    assert len(secret) == 64
    files = [path for top in (store, scratch / "log", *records(scratch)) for path in top.rglob("*") if path.is_file()]
    files += [Path(f"/proc/{pid}/{name}") for pid in daemons() for name in ("cmdline", "environ")]
    for content in map(Path.read_bytes, files):
        assert secret.encode() not in content and bytes.fromhex(secret) not in content


def test_the_default_launcher_is_ssh_and_the_programs_work_from_any_folder(scratch, store, cleanup):
    folder = scratch / "it's a prefix"
    folder.mkdir()
    run("cp", HERE.programs["stagectl"], HERE.programs["stagefsd"], folder)
    script(scratch / "ssh", f'shift 2; echo "$1" >> {scratch}/called; shift; exec sh -c "exec $*"')
    cleanup.callback(stagectl, "down", scratch / "m0")
    run(folder / "stagectl", "up", "--hosts", "localhost,far", "--mount", scratch / "m{node}", "--store", store,
        env={"PATH": f"{scratch}:{os.environ['PATH']}"})
    assert (scratch / "called").read_text() == "far\n" and len(leftovers.mounts(scratch)) == 2


@pytest.mark.slow
def test_an_idle_daemon_is_small_and_asleep(make_cluster, start_job):
    def switches():
        return sum(int(line.split()[1]) for pid in job.pids for status in Path(f"/proc/{pid}/task").glob("*/status")
                   for line in status.read_text().splitlines() if "ctxt_switches" in line)

    def asleep():
        before = switches()
        time.sleep(1.2)
        return switches() == before

    job = start_job(make_cluster(2))  # where no other test's programs can come upon the mounts
    wait_until(asleep, "no thread wakes for more than a second")
    for pid in job.pids:
        assert int(leftovers.proc_file(pid, "status").partition("VmRSS:")[2].split()[0]) < 16 * 1024
