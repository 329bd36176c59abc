"""The seeded fault test. STAGEFS_TEST_CHAOS=ROUNDS[:SEED] sets how many random rounds it plays, and which."""

import json
import os
import re

import pytest

from chaos_losses import LOSSES, Losses
from chaos_model import Wrong
from chaos_rounds import Chaos

ROUNDS, _, SEED = os.environ.get("STAGEFS_TEST_CHAOS", "4").partition(":")
ROUNDS, SEED = int(ROUNDS), int(SEED or 1)
WAYS = {"daemon": ["--no-passthrough"], "passthrough": [], "backing": ["--capacity", "3M", "--fan-out", 2],
        "relays": ["--capacity", "8M"]}


@pytest.fixture
def make_chaos(request, make_cluster, start_job, scratch, cleanup, monkeypatch):
    def make(way="daemon", kind=Chaos, **settings):
        backing = scratch / "backing" if way in ("backing", "relays") else None
        if way == "relays":
            request.getfixturevalue("relays")
        if way in ("relays", "passthrough"):
            monkeypatch.setenv("STAGEFS_TEST_LATE_EVERY", "5")
        # Some runs have their directories split while the faults go on, and the others keep them whole.
        if way == "passthrough" or kind is Losses:
            monkeypatch.setenv("STAGEFS_TEST_SPLIT", os.environ.get("STAGEFS_TEST_SPLIT", "60"))
        if backing:
            backing.mkdir()
        chaos = kind(make_cluster(4), start_job, SEED, WAYS[way], backing, **settings)
        cleanup.callback(chaos.close)
        return chaos

    return make


def play(chaos, rounds, *plan):
    try:
        for _ in range(rounds):
            chaos.play(*plan)
    except AssertionError as error:
        lane = re.match(r"lane (\d+)", str(error))
        story = chaos.story(int(lane[1]) if lane else 0)
        (chaos.job.directory / "story").write_text(story)
        error.args = (f"seed {chaos.seed}, round {chaos.round}: {error}\n{chaos.job.directory}/story ends:\n"
                      f"{story[-2500:]}",)
        raise


@pytest.mark.slow
@pytest.mark.timeout(120 + 30 * ROUNDS)
@pytest.mark.parametrize("way", WAYS)
def test_no_answer_is_wrong_through_random_faults(make_chaos, way):
    chaos = make_chaos(way)
    play(chaos, ROUNDS)
    figures = chaos.figures()
    print(json.dumps(figures))
    assert figures["calls"]["answered"] > 100 * ROUNDS


@pytest.mark.slow
def test_no_writer_of_a_cache_keeps_waiting_for_a_disk_that_others_have_filled(make_chaos):
    chaos = make_chaos("backing")
    for number in range(12):
        play(chaos, 1, [("fill", number % 4)], True)
    assert chaos.figures()["calls"]["answered"] > 1000


@pytest.mark.medium
def test_no_answer_is_wrong_through_each_kind_of_fault(make_chaos):
    chaos = make_chaos()
    for faults in ([("kill", 1), ("fill", 2)], [("stop", 2), ("cut", 3)], [("fill all", 0), ("kill all", 0)]):
        play(chaos, 1, faults, True)
    assert {"EIO", "ENOTCONN"} <= set(chaos.figures()["calls"])


@pytest.mark.slow
@pytest.mark.timeout(120 + 60 * ROUNDS)
@pytest.mark.parametrize("way", WAYS if "STAGEFS_TEST_CHAOS" in os.environ else ["daemon"])
def test_nothing_acknowledged_is_lost_with_a_node_and_its_store(make_chaos, way):
    """Unless rounds are asked for, each node is lost once, and none is silent: so no timeout need be short."""
    if "STAGEFS_TEST_CHAOS" in os.environ:
        chaos = make_chaos(way, Losses, timeout_s=2)
        play(chaos, ROUNDS)
    else:
        chaos = make_chaos(way, Losses, timeout_s=10)
        for node, loss in enumerate(list(LOSSES)[:4]):
            play(chaos, 1, loss, node)
    figures = chaos.figures()
    print(json.dumps(figures))
    assert figures["faults"].get("was unprotected", 0) <= figures["rounds"] // 10


def zero_the_data(chaos, found):
    for path in (chaos.mounts[0] / name for name in filter(found.get, found)):
        path.write_bytes(bytes(path.stat().st_size))


def lose_a_file(chaos, found):
    (chaos.mounts[0] / next(filter(found.get, found))).unlink()


def shorten_a_file(chaos, found):
    path = max((chaos.mounts[0] / name for name in filter(found.get, found)), key=os.path.getsize)
    os.truncate(path, path.stat().st_size - 1)


def shorten_a_listing(chaos, found):
    (chaos.mounts[0] / "d2" / f"{39:0200}").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("harm, complaint", [(zero_the_data, "a read of"), (lose_a_file, "but the names are"),
                                             (shorten_a_file, "the size is"), (shorten_a_listing, "lacks 1 names")])
def test_the_check_notices_harm_done_behind_its_back(make_chaos, harm, complaint):
    chaos = make_chaos()
    while not any(any(path.read_bytes()) for path in map(chaos.mounts[0].joinpath, chaos.settle(True))
                  if path.is_file()):
        chaos.play([])
    harm(chaos, chaos.settle(True))
    with pytest.raises(Wrong, match=complaint):
        chaos.settle()


@pytest.mark.slow
def test_the_check_notices_a_call_that_outlasts_its_bound(make_chaos):
    chaos = make_chaos(bound_s=0.3)
    with pytest.raises(Wrong, match="has taken over"):
        chaos.play([("cut", 0)], True)
