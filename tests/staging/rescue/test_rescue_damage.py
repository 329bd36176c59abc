"""Damaged stores: --resume and rescue name the damage, and neither gives a wrong byte."""

import ctypes
import hashlib
import os
import random
import re
import signal
import struct
from pathlib import Path

import pytest

from harness import leftovers
from harness.files import CHUNK, noise
from harness.host import HERE, run, stagectl, wait_until
from harness.rescue import assert_nothing_wrong, data_file, describe, edit, fill, flip, folder, rescue, stop_cleanly
from harness.signals import kill

PAGE = os.sysconf("SC_PAGESIZE")
INODE_CUTTING = 2


@pytest.fixture
def kept(start_job):
    job = start_job(2)
    fill(job.mounts)
    job.wanted, job.inodes = stop_cleanly(job)
    job.db = folder(job.stores[0]) / "meta.db"
    return job


def refusal(job):
    said = stagectl("up", *job.options, "--resume", status=1).stderr
    assert not job.mounted()
    return said


def assert_named(job, out, words):
    result = rescue(*job.stores, out, status=1)
    assert words in result["said"] and str(folder(job.stores[0])) in result["said"]
    assert_nothing_wrong(out, job.wanted)
    before = describe(job.stores[0])
    said = refusal(job)
    assert words in said and "stagectl rescue" in said
    assert describe(job.stores[0]) == before
    return result


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


DATABASE_DAMAGE = {
    "emptied": lambda db: os.truncate(db, 0),
    "cut": lambda db: os.truncate(db, 5 * PAGE),
    "missing": lambda db: db.unlink(),
    "zeroed": lambda db: overwrite(db, 0, bytes(db.stat().st_size)),
    "heads zeroed": lambda db: overwrite(db, 0, bytes(2 * PAGE)),
    "noise": lambda db: overwrite(db, 2 * PAGE, noise(CHUNK)),
    "name": lambda db: edit(db, b"spanning", b"spanninf"),
}


@pytest.mark.medium
@pytest.mark.parametrize("sealed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_damaged_database_is_named(kept, scratch, sealed):
    sound = kept.db.read_bytes()
    if not sealed:
        (kept.db.parent / "seal").unlink()
    for name, damage in DATABASE_DAMAGE.items():
        damage(kept.db)
        assert_named(kept, scratch / name, "meta.db")
        assert [path.read_bytes() for path in (scratch / name).rglob("own1")] == [noise(5000, 1)]
        kept.db.write_bytes(sound)
    assert not sealed or describe(scratch / "heads zeroed") == kept.wanted
    kept.up("--resume")
    assert describe(kept.mounts[0]) == kept.wanted


def test_the_seal_shows_a_changed_value(kept, scratch):
    edit(kept.db, struct.pack("<Q", 9 * CHUNK), struct.pack("<Q", 8 * CHUNK))
    result = assert_named(kept, scratch / "out", "has changed")
    assert (scratch / "out" / result["problems"]["linked"]["saved_as"]).read_text() == "two names"


def test_a_seal_that_is_outdated_or_damaged_is_ignored(kept):
    """The first release leaves a seal in place when it resumes."""
    seal = kept.db.parent / "seal"
    outdated = seal.read_bytes()
    kept.up("--resume").down("--keep")
    seal.write_bytes(outdated)
    kept.up("--resume").down("--keep")
    flip(seal, seal.stat().st_size - 1)
    kept.up("--resume")
    assert describe(kept.mounts[0]) == kept.wanted


@pytest.mark.slow
@pytest.mark.parametrize("sealed", [True, False])
def test_flipped_bits_never_crash_and_under_a_seal_never_pass(kept, scratch, sealed):
    """Without a seal a flip may leave a valid record, such as another time."""
    chance, files = random.Random(8), [folder(store) / name for store in kept.stores for name in ("meta.db", "seal")]
    sound = [path.read_bytes() for path in files]
    used = [at for at, byte in enumerate(sound[0]) if byte]
    outcomes = set()
    for round in range(60):
        for path, content in zip(files, sound):
            path.write_bytes(content if sealed or path.name != "seal" else b"")
        flip(kept.db, chance.choice(used) if round % 4 else chance.randrange(2) * PAGE + chance.randrange(152),
             chance.randrange(8))
        out = scratch / f"out{round}"
        result = rescue(*kept.stores, out, status=None)
        outcomes.add(result["status"])
        if sealed:
            assert_nothing_wrong(out, kept.wanted)
            assert result["status"] or describe(out) == kept.wanted
        if round % 6 == 0 and stagectl("up", *kept.options, "--resume", status=None).returncode == 0:
            assert not result["damaged_stores"]
            assert not sealed or describe(kept.mounts[0]) == kept.wanted
            stagectl("down", kept.mounts[0], "--keep")
        run("chmod", "-R", "u+rwX", out)
    assert outcomes == {0, 1}


def test_a_damaged_identity_is_named_and_the_files_are_saved(kept, scratch):
    identity = kept.db.parent / "identity"
    sound = identity.read_bytes()
    for number, text in enumerate([b"", sound[:60], bytes(len(sound)), sound.replace(b"disks", b"dispc"), None]):
        identity.unlink() if text is None else identity.write_bytes(text)
        assert_named(kept, scratch / f"out{number}", "identity")
        assert describe(scratch / f"out{number}") == kept.wanted
    identity.write_bytes(sound.replace(b"node 0", b"node 1"))
    assert "another job or node" in refusal(kept)
    assert "identity" in rescue(*kept.stores, scratch / "out", status=1)["said"]


def test_a_store_left_by_another_boot_is_only_rescued(kept, scratch):
    identity, out = kept.db.parent / "identity", scratch / "out"
    identity.write_text(re.sub("boot .*\nstate stopped", f"boot {'1' * 36}\nstate running", identity.read_text()))
    assert "stagectl rescue" in refusal(kept)
    result = rescue(*kept.stores, out, status=1)
    assert not result["complete"] and not result["problems"]
    assert result["unclean"] and "warning" in result["said"] and "machine went down" in result["said"]
    assert describe(out) == kept.wanted
    (out / "visitor").write_text("a sure copy")
    assert "there already" in rescue(*kept.stores, out, status=1)["problems"]["visitor"]["reason"]
    assert (out / "visitor").read_text() == "a sure copy"


@pytest.mark.parametrize("name, node, length", [("d0/own0", 0, None), ("spanning", 1, 2 * CHUNK + 5)])
def test_a_missing_or_short_data_file_is_named(kept, scratch, name, node, length):
    part = data_file(kept.stores[node], kept.inodes[name])
    sound = part.read_bytes()
    part.unlink() if length is None else os.truncate(part, length)
    result = rescue(*kept.stores, scratch / "out", status=1)
    [lost] = result["problems"].pop(name)["missing"]
    assert (lost["node"], lost["offset"], lost["offset"] + lost["length"]) == (node, length or 0, len(sound))
    assert not result["problems"] and set(kept.wanted) - set(describe(scratch / "out")) == {name}
    said = refusal(kept)
    assert str(part) in said and os.path.basename(name) in said and "stagectl rescue" in said
    part.write_bytes(sound)
    kept.up("--resume")
    assert describe(kept.mounts[0]) == kept.wanted


@pytest.mark.slow
def test_a_node_that_lost_a_data_file_is_not_restarted(start_job):
    job = start_job(2)
    fill(job.mounts)
    ino = (job.mounts[0] / "spanning").stat().st_ino
    os.kill(job.pids[1], signal.SIGINT)
    wait_until(lambda: not leftovers.alive(job.pids[1]), "the daemon has stopped")
    data_file(job.stores[1], ino).unlink()
    assert "'spanning'" in stagectl("up", *job.options, "--resume", status=1).stderr
    kill(*job.pids[:1])


def test_a_truncation_that_was_only_recorded_is_completed(kept, scratch):
    (kept.db.parent / "seal").unlink()
    content, size = bytearray(kept.db.read_bytes()), kept.wanted["spanning"]["size"]
    for record in re.finditer(re.escape(struct.pack("<3Q", kept.inodes["spanning"], 1, size)), bytes(content)):
        struct.pack_into("<Q", content, record.start() + 16, CHUNK + 1)
        struct.pack_into("<H", content, record.start() + 120, INODE_CUTTING)
    kept.db.write_bytes(content)
    rescue(*kept.stores, scratch / "out")
    assert (scratch / "out/spanning").stat().st_size == CHUNK + 1
    kept.up("--resume")
    assert describe(kept.mounts[0]) == describe(scratch / "out")


def library(name):
    return ctypes.CDLL(re.search(rf"/\S*lib{name}\S*", run("ldd", HERE.programs["stagefsd"]).stdout)[0])


def job_id_of(store):
    return bytes.fromhex(re.search("job (.*)", (store / "identity").read_text())[1])


def put_record(db, table, key, value):
    lmdb, env, txn, handle = library("lmdb"), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint()
    no_subdir_or_lock = 0x404000
    key_and_value = [struct.pack("NP", len(data), ctypes.cast(data, ctypes.c_void_p).value) for data in (key, value)]
    assert not (lmdb.mdb_env_create(ctypes.byref(env)) or lmdb.mdb_env_set_maxdbs(env, 1)
                or lmdb.mdb_env_open(env, bytes(db), no_subdir_or_lock, 0o600)
                or lmdb.mdb_txn_begin(env, None, 0, ctypes.byref(txn))
                or lmdb.mdb_dbi_open(txn, table, 0, ctypes.byref(handle))
                or lmdb.mdb_put(txn, handle, *key_and_value, 0) or lmdb.mdb_txn_commit(txn))
    lmdb.mdb_env_close(env)


def test_a_part_whose_disk_lost_writes_is_not_whole(kept, scratch):
    put_record(kept.db, b"settings", struct.pack("8sQQ", b"flaw", kept.inodes["d0/own0"], 0), struct.pack("iI", -5, 1))
    result = rescue(*kept.stores, scratch / "out", status=1)
    assert list(result["problems"]) == ["d0/own0"] and not (scratch / "out/d0/own0").exists()
    assert "lost writes" in result["problems"]["d0/own0"]["missing"][0]["cause"]


def test_bytes_that_are_lost_for_two_causes_count_once(kept, scratch):
    ino, size = kept.inodes["d0/own0"], kept.wanted["d0/own0"]["size"]
    put_record(kept.db, b"settings", struct.pack("8sQQ", b"flaw", ino, 0), struct.pack("iI", -5, 1))
    done = run("strace", "-f", "-o", "/dev/null", "-P", data_file(kept.stores[0], ino), "-e",
               "inject=pread64,copy_file_range:error=EIO", HERE.programs["stagectl"], "rescue", *kept.stores,
               scratch / "out", status=1)
    assert "lost writes" in done.stdout and "unreadable" in done.stdout
    assert f"d0/own0: {size} of its {size} bytes are missing" in done.stdout


def test_the_database_of_a_failed_disk_is_read_from_its_refuge(kept, scratch, cleanup):
    name = hashlib.blake2b(b"db 0", digest_size=16, key=job_id_of(kept.db.parent)).hexdigest()
    refuge = Path(f"/dev/shm/stagefs-{name}.db")
    kept.db.chmod(0o1600)
    assert_named(kept, scratch / "outdated", "out of date")
    cleanup.callback(refuge.unlink, missing_ok=True)
    refuge.write_bytes(kept.db.read_bytes())
    os.truncate(kept.db, 0)
    assert "disk failed" in rescue(*kept.stores, scratch / "out", status=1)["said"]
    assert describe(scratch / "out") == kept.wanted


def name_hash(job_id, name):
    digest = ctypes.create_string_buffer(8)
    library("sodium").crypto_shorthash_siphash24(digest, name, ctypes.c_ulonglong(len(name)), job_id)
    return struct.pack(">Q", int.from_bytes(digest.raw, "little") >> 1)


def test_names_in_records_never_lead_outside_the_target(start_job, scratch):
    job = start_job(1)
    renames = {b"AAAAAAAAAAAAA": b"../../escaped", b"BBBBBBBBBBBBBB": b"../way/escaped", b"\1\2": b".."}
    (job.mounts[0] / "way").symlink_to(scratch)
    for number, name in enumerate(renames):
        (job.mounts[0] / f"d{number}" / os.fsdecode(name) / "in").mkdir(parents=True)
    job.down("--keep")
    store = folder(job.stores[0])
    (store / "seal").unlink()
    job_id = job_id_of(store)
    for old, new in renames.items():
        entry = struct.pack("<II", 0o40000, 0)
        edit(store / "meta.db", name_hash(job_id, old), name_hash(job_id, new))
        edit(store / "meta.db", *((old, new) if len(old) > 2 else (entry + old, entry + new)))
    before = set(os.listdir(scratch))
    result = rescue(store, scratch / "out", status=1)
    assert "malformed record" in result["said"]
    assert set(os.listdir(scratch)) == before | {"out"} and not (scratch / "out/in").exists()
    assert len(list(scratch.glob("out/lost+found/**/in"))) == 3


@pytest.mark.slow
def test_a_database_with_a_long_history_is_not_taken_for_damaged(start_job, scratch):
    job, chance = start_job(1), random.Random(3)
    names = []
    for round in range(3):
        for number in range(1500):
            names.append(job.mounts[0] / f"{round}-{number}{'x' * chance.randrange(200)}")
            names[-1].write_text("f")
            if number % 50 == 0:
                os.setxattr(names[-1], "user.big", noise(60000))
                os.setxattr(names[-1], "user.big", noise(chance.randrange(3000)))
        chance.shuffle(names)
        for _ in range(1200):
            names.pop().unlink()
        kill(*job.pids) if round else job.down("--keep")
        job.up("--resume")
    wanted, _ = stop_cleanly(job)
    rescue(job.stores[0], scratch / "out")
    assert describe(scratch / "out") == wanted
