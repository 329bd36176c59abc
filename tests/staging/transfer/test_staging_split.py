"""Transfers of split directories: whole, with a shard lost, and with their home lost."""

import os

import pytest
from harness import crowd
from harness.files import error_of
from harness.host import wait_until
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

    def hidden():
        """Names stay known while their leases last."""
        return [path for path in sorted(makers) if makers[path] != 2 and not path.startswith("single")
                and all(error_of(os.stat, mount / name / path) == "EIO" for mount in job.mounts[:2])]

    wait_until(lambda: {path[0] for path in hidden()} == {"f", "s"}, "a file and a subdirectory are out of reach")
    for path in (hidden()[0], hidden()[-1]):
        stage("out", top / path, scratch / path[0], status=1)
        assert (scratch / path[0]).read_text() == path
    links = [top / f"link{number}" for number in range(crowd.MANY)]
    assert all((scratch / "out" / link.name).is_symlink() for link in links)
    wait_until(lambda: any(error_of(os.lstat, link) for link in links), "a link is out of reach")
    stage("out", next(link for link in links if error_of(os.lstat, link)), scratch / "led to", status=1)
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
