"""`stagectl doctor` agrees with `up`, and names what a test has broken."""

import json
import os
import shutil

import pytest

from harness.host import HERE, run, stagectl
from harness.namespaces import NO_NAMESPACES


def doctor(*options, host=HERE, before=(), status=0, env=None):
    """The findings, by check."""
    done = host.run(*before, host.programs["stagectl"], "doctor", "--json", *options, status=status, env=env)
    result = json.loads(done.stdout)
    assert result["ok"] == (status == 0)
    found = {}
    for row in result["checks"]:
        assert row["status"] == "ok" or row["advice"]
        found.setdefault(row["check"], []).append(row)
    return found


def statuses(found, check):
    return [row["status"] for row in found[check]]


def after_mounting(script, directory):
    """Words that run a command in a mount namespace of its own, after a script that knows `directory` as $0."""
    return ["unshare", "--mount", "--propagation", "private", "sh", "-ec", f'{script}; exec "$@"', directory]


def test_it_agrees_with_up_and_leaves_nothing(start_job, scratch):
    job = start_job(1)
    place = HERE.mkdir(scratch / "place")
    for name in "store", "empty", "full/x":
        HERE.mkdir(place / name)
    (place / "file").touch()
    before = sorted(place.rglob("*"))
    points = [place / "new/{node}", place / "empty", place / "full", place / "file", job.mounts[0], job.mounts[0] / "x"]
    found = doctor("--store", place / "store", "--store", place / "\x1b<none>", "--store", place / "file",
                   *(word for point in points for word in ("--mount", point)), status=1)
    assert statuses(found, "mount-point") == ["ok", "ok", "failed", "failed", "failed", "failed"]
    assert statuses(found, "store")[1:] == ["failed", "failed"]
    volume = os.statvfs(place)
    assert found["store"][0]["size_bytes"] == volume.f_blocks * volume.f_frsize
    assert statuses(found, "trial-mount") == ["ok"]
    assert (statuses(found, "passthrough") == ["ok"]) == (job.status()["nodes"][0]["data_path"] == "passthrough")
    assert sorted(place.rglob("*")) == before


def test_text_and_bad_words(scratch):
    text = stagectl("doctor", "--store", scratch / "\x1b[2J", status=1).stdout
    assert "\\x1b[2J" in text and "\x1b" not in text and "-> Make that directory" in text
    stagectl("doctor", "/nvme", status=2)
    stagectl("doctor", "--store", "", status=2)


def test_a_plain_user_with_low_limits(plain_user):
    found = doctor(host=plain_user, before=["prlimit", "--nofile=200:300", "--fsize=4096"],
                   env={"SLURM_TMPDIR": "/no/such", "TMPDIR": plain_user.home, "FI_PROVIDER": "none"})
    assert [statuses(found, check) for check in ("fusermount3", "trial-mount", "passthrough")] == [
        ["ok"], ["ok"], ["note"]]
    assert [(row["status"], row["limit"]) for row in found["open-files"] + found["file-size"]] == [
        ("warning", 300), ("warning", 4096)]
    assert [(row["path"], "(the default" in row["text"]) for row in found["store"][1:]] == [
        (str(plain_user.home), True), ("/tmp", False)]
    assert found["fabric"][0]["providers"] == []


def test_a_sandbox_without_the_helper_says_which_way_works(plain_user):
    found = doctor(host=plain_user, before=["setpriv", "--no-new-privs"])
    assert statuses(found, "fusermount3") == statuses(found, "trial-mount") == ["warning"]
    assert "no_new_privs" in found["fusermount3"][0]["text"] and "stagectl run" in found["trial-mount"][0]["advice"]
    assert statuses(found, "namespace") == ["ok"] and "instead of" in found["namespace"][0]["text"]


def test_a_sandbox_that_forbids_mounting(plain_user):
    found = doctor(host=plain_user, before=["setpriv", "--no-new-privs", *NO_NAMESPACES], status=1)
    assert statuses(found, "fusermount3") == statuses(found, "trial-mount") == ["failed"]
    assert statuses(found, "namespace") == ["note"] and "max_user_namespaces" in found["namespace"][0]["text"]


@pytest.mark.root("to mount in a namespace")
def test_a_mount_point_on_ramfs_is_named_with_a_remedy(plain_user):
    memory = plain_user.mkdir(plain_user.home / "memory")
    run("nsenter", f"--target={plain_user.holder.pid}", "--mount",
        "mount", "-t", "ramfs", "-o", "mode=1777", "none", memory)
    options = ["--mount", memory / "bb", "--store", plain_user.home]
    for message in (plain_user.stagectl("up", *options, status=1).stderr,
                    doctor(*options, host=plain_user, status=1)["mount-point"][0]["text"]):
        assert "that is on ramfs; choose a --mount" in message and "0x" not in message
    plain_user.stagectl("run", *options, "--discard", "--", "sh", "-c", f"stat -f -c %T {memory}/bb | grep fuse")


@pytest.mark.root("to mount in a namespace")
def test_memory_in_disguise_and_no_fuse(scratch):
    script = ("cd $0; mkdir t o; mount -t tmpfs -o size=8M none t; mkdir t/l t/u t/w; "
              "mount -t overlay -o lowerdir=$0/t/l,upperdir=$0/t/u,workdir=$0/t/w none o; "
              "mount --bind /dev/fuse /dev/fuse; mount -o remount,bind,nodev /dev/fuse")
    found = doctor("--store", scratch / "t", "--store", scratch / "o", before=after_mounting(script, scratch), status=1)
    assert [(row["status"], row["medium"], row["type"], row["size_bytes"]) for row in found["store"]] == [
        ("warning", "memory", "tmpfs", 8 << 20), ("warning", "memory", "overlay on tmpfs", 8 << 20)]
    assert statuses(found, "fuse") == ["failed"]


def test_a_network_store_and_the_providers(start_job):
    job = start_job(1)
    found = doctor("--store", job.mounts[0], env={"FI_PROVIDER": "tcp"})
    assert (found["store"][0]["status"], found["store"][0]["medium"]) == ("warning", "network")
    fabric = found["fabric"][0]
    assert fabric["status"] == "note"
    assert fabric["providers"][0].startswith("tcp") if fabric["providers"] else "without libfabric" in fabric["text"]


def test_a_missing_daemon(scratch):
    shutil.copy(HERE.programs["stagectl"], scratch)
    assert f"{scratch}/stagefsd" in run(scratch / "stagectl", "doctor", status=1).stdout
