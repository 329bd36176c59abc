"""Transfers of split directories: whole, with a shard lost, and with their home lost."""

import os
from itertools import count

import pytest
from harness import crowd
from harness.files import error_of
from harness.splits import make_split
from harness.staging import causes, describe, kill, stage, temps, texts, write

LOST_NAMES = "Some of the directory's names are on a node that does not answer"


@pytest.fixture
def job(start_job, monkeypatch):
    crowd.split_early(monkeypatch)
    return start_job(3)


@pytest.mark.medium
def test_a_flat_directory_goes_in_and_out_whole(job, scratch):
    source = write(scratch / "in", {f"file{number}": str(number) for number in range(300)} | {"sub/inner": "inner"})
    os.link(source / "file0", source / "twin")
    bb = job.mounts[1] / "d"
    make_split(job, bb)
    stage("in", source, bb)
    assert describe(bb) == describe(source)
    assert stage("in", source, bb)["unchanged"] == 302
    stage("out", "--delete", bb, scratch / "out")
    assert describe(scratch / "out") == describe(source)
    for number in range(1, 300, 2):
        (bb / f"file{number}").unlink()
    (bb / "new").write_text("new")
    result = stage("out", "--delete", bb, scratch / "out")
    assert (result["files"], result["deleted"]) == (1, 150) and describe(scratch / "out") == describe(bb)
    job.down()


@pytest.mark.medium
@pytest.mark.parametrize("name", ["d", "."])
def test_the_files_of_a_lost_shard_are_saved_in_their_places(job, scratch, name):
    (job.mounts[0] / name).mkdir(exist_ok=True)
    makers, top = crowd.fill(job, name), job.mounts[1] / name
    for number in range(crowd.MANY):
        (top / f"link{number}").symlink_to("sub0")
    kill(job, 2)
    result = stage("out", "--exclude", "file7", top, scratch / "out", status=1)
    assert causes(result)[top.name] == LOST_NAMES
    del makers["file7"]
    crowd.assert_survivors(texts(scratch / "out"), makers, lost=2)
    assert not temps(scratch / "out")
    saved = texts(scratch / "out")
    stage("out", "--exclude", "file7", top, scratch / "out", status=1)
    assert texts(scratch / "out") == saved

    spare = next(spare for spare in map("spare{}".format, count()) if error_of(os.stat, top / spare) == "ENOENT")

    def is_in_lost_shard(first, mount):
        """A rename needs the name's shard, and ends that node's lease on the name."""
        error = error_of(os.rename, mount / name / first, mount / name / spare)
        if not error:
            os.rename(mount / name / spare, mount / name / first)
        return error == "EIO"

    def find_hidden(form):
        return next(path for path in map(form.format, range(8, crowd.MANY))
                    if all(is_in_lost_shard(path.split("/")[0], mount) for mount in job.mounts[:2]))

    for path in (find_hidden("file{}"), find_hidden("sub{}/inner")):
        stage("out", top / path, scratch / path[0], status=1)
        assert (scratch / path[0]).read_text() == path
    links = [top / f"link{number}" for number in range(crowd.MANY)]
    assert all((scratch / "out" / link.name).is_symlink() for link in links)
    stage("out", top / find_hidden("link{}"), scratch / "led to", status=1)
    assert not (scratch / "led to").is_symlink()
    job.destroy()


@pytest.mark.medium
@pytest.mark.parametrize("maker", ["d", "d/split"])
def test_a_split_directory_that_is_lost_or_cut_off_goes_to_lost_and_found(job, scratch, maker):
    for name in ("d", "d/split"):
        (job.mounts[2 if name == maker else 0] / name).mkdir()
    makers = crowd.fill(job, "d/split")
    kill(job, 2)
    stage("out", job.mounts[0], scratch / "out", status=1)
    saved = texts(scratch / "out")
    assert set(saved.values()) == {name for name, node in makers.items() if node != 2}
    assert all(name == f"lost+found/d/split/{text}" for name, text in saved.items() if not text.startswith("single"))
    job.destroy()
