"""--backing with almost no room: loading, writing, draining and evicting all race on the same files."""

import os
import random

import pytest

from harness.files import MIB, PUNCH_HOLE, assert_everywhere, assert_same, fallocate, together
from harness.staging import big, temps

STEPS = int(os.environ.get("STAGEFS_TEST_CACHE_STEPS", 40))
SEED = int(os.environ.get("STAGEFS_TEST_SEED", 1))
STRIDE = 333_333


def work_alone(path, model, chance):
    fd = os.open(path, os.O_RDWR)
    for step in range(STEPS):
        at, length, what = chance.randrange(9 * MIB), chance.choice([1, 5000, MIB, 2 * MIB + 3]), chance.randrange(12)
        if what < 4:
            data = bytes([1 + step % 255]) * length
            assert os.pwrite(fd, data, at) == length
            model.extend(bytes(max(at - len(model), 0)))
            model[at:at + length] = data
        elif what == 4:
            os.ftruncate(fd, at)
            model[:] = model[:at].ljust(at, b"\0")
        elif what == 5:
            fallocate(fd, PUNCH_HOLE, at, length)
            model[at:at + length] = bytes(len(model[at:at + length]))
        elif what == 6:
            os.close(fd)
            assert_same(path.read_bytes(), model, f"{path} at step {step}")
            fd = os.open(path, os.O_RDWR)
        else:
            assert_same(os.pread(fd, length, at), model[at:at + length], f"{path} from {at} at step {step}")
    os.close(fd)


def work_among_others(path, model, chance, mine):
    fd = os.open(path, os.O_RDWR)
    for step in range(STEPS):
        at = chance.choice(mine) * STRIDE
        if chance.randrange(2):
            model[at:at + STRIDE] = bytes([1 + step % 255]) * STRIDE
            assert os.pwrite(fd, model[at:at + STRIDE], at) == STRIDE
        else:
            assert_same(os.pread(fd, STRIDE, at), model[at:at + STRIDE], f"{path} from {at} at step {step}")
    os.close(fd)


@pytest.mark.medium
@pytest.mark.concurrent
@pytest.mark.parametrize("layout", ["auto", pytest.param("local", marks=pytest.mark.slow),
                                    pytest.param("stripe", marks=pytest.mark.slow)])
def test_every_byte_stays_right(home, start_job, layout):
    models = {name: bytearray(big(60 * STRIDE if name == "shared" else 6 * MIB, ord(name[0])))
              for name in ("0", "1", "2", "shared")}
    for name, model in models.items():
        (home / name).write_bytes(model)
    job = start_job(3, "--backing", home, "--capacity", "4M", "--layout", layout, "--no-passthrough")

    def work(number, mount):
        chance = random.Random(10 * SEED + number)
        if number < 3:
            work_alone(mount / str(number), models[str(number)], chance)
        else:
            work_among_others(mount / "shared", models["shared"], chance, range(number - 3, 60, 3))

    together(work, job.mounts * 2)
    job.stagectl("flush", job.mounts[0])
    for name, model in models.items():
        assert_everywhere([home, *job.mounts], name, model)
    assert not temps(home) and job.status()["backing"]["conflict_count"] == 0
