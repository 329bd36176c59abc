"""Someone deletes data files from the store of a running job, as a cleaner of /tmp may."""

import os

import pytest

from harness.files import CHUNK, assert_everywhere, error_of, noise, opened
from harness.staging import causes, stage, texts


@pytest.mark.parametrize("since", ["made", "found"])
def test_a_deleted_data_file_is_an_error_and_never_a_hole(start_job, scratch, data_path, since):
    job = start_job(2, *data_path)
    for name in ("rewritten", "removed"):
        (job.mounts[1] / name).write_bytes(noise(2 * CHUNK))
    (job.mounts[0] / "safe").write_text("safe")
    inos = [(job.mounts[1] / name).stat().st_ino for name in ("rewritten", "removed")]
    if since == "found":
        job.down("--keep")
        job.up("--resume")
    # The daemon keeps its latest files open.
    for number in range(300):
        (job.mounts[1] / f"other{number}").write_text("x")
    for ino in inos:
        [part] = job.stores[1].glob(f"*/data/*/{ino:x}")
        part.unlink()

    for mount in job.mounts:
        assert error_of((mount / "removed").read_bytes) == "EIO"
        with opened(mount / "rewritten", os.O_RDWR) as fd:
            assert error_of(os.pwrite, fd, b"x", 0) == "EIO"
    result = stage("out", "--exclude", "other*", job.mounts[0], scratch / "out", status=1)
    assert sorted(causes(result)) == ["removed", "rewritten"] and texts(scratch / "out") == {"safe": "safe"}
    assert "has been deleted" in job.log_tails()

    assert error_of(os.truncate, job.mounts[0] / "removed", 5) == "EIO"
    (job.mounts[0] / "removed").unlink()
    (job.mounts[1] / "new").write_text("new")
    (job.mounts[1] / "new").rename(job.mounts[1] / "rewritten")
    assert_everywhere(job.mounts, "rewritten", b"new")
    stage("out", job.mounts[0], scratch / "out")
