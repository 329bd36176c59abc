"""The advice, the text and the page: names stay text, and thousands of nodes stay usable."""

import os

import pytest

from harness.report import MIB, SECOND, ids, in_browser, made_up_node, render, report_of, write

# Each name, and how people are shown it.
NAMES = {
    b"<script>": "<script>",
    b"<img src=x onerror=document.title=1>": "<img src=x onerror=document.title=1>",
    b"<!--&amp;\"'@DATA@": "<!--&amp;\"'@DATA@",
    b"\x1b[2J\n\xff\x9b": "\\x1b[2J\\n\\xff\\x9b",
    "\u009b\u202e\u00e9\U0001f600".encode(): "\\u009b\\u202e\u00e9\U0001f600",
    b"a</script></noscript></pre><script>": "a</script></noscript></pre><script>",
}


def odd_files(start_job):
    job = start_job(2, "--no-passthrough")
    for i, name in enumerate(NAMES):
        path = job.mounts[i % 2] / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, 1000 - i, 1)
    return job


def test_names_stay_text(start_job):
    job = odd_files(start_job)
    assert [os.fsencode(file["path"]) for file in report_of(job)["files"]] == [b"/" + name for name in NAMES]
    text = job.stagectl("report", job.mounts[0]).stdout
    assert all(f"  /{shown}\n" in text for shown in NAMES.values())
    assert text.replace("\n", "").isprintable()


@pytest.mark.slow
def test_the_page_shows_names_as_text(start_job, scratch):
    job = odd_files(start_job)
    job.stagectl("report", job.mounts[0], "--html", scratch / "page.html")
    assert in_browser(scratch / "page.html", """return {
        names: texts("#files td.name"), title: document.title, written: texts("#nodes td:nth-child(3)"),
        foreign: document.querySelectorAll("img, main script, [src], [href]").length,
        scripts: document.scripts.length, loaded: performance.getEntriesByType("resource").length,
        drawn: [...document.querySelectorAll("#nodes svg")].map(svg => svg.getBBox().height > 0),
    }""") == {"names": [f"/{shown}" for shown in NAMES.values()], "title": "StageFS I/O report",
              "written": ["2.9 KiB", "2.9 KiB"], "foreign": 0, "scripts": 3, "loaded": 0, "drawn": [True, True]}


@pytest.mark.slow
def test_no_table_is_cut_off_at_the_pages_full_width(scratch):
    row = made_up_node(0, **{f"{way}__daemon__{name}": 123_456_789_000 for way in ("read", "write")
                             for name in ("bytes", "local_bytes", "remote_bytes", "calls", "ns")})
    assert in_browser(render(scratch, [row])[2], """
        document.body.style.cssText = "box-sizing: border-box; width: 1200px";
        return [...document.querySelectorAll(".scroll")].filter(box => box.scrollWidth > box.clientWidth)
            .map(box => box.closest("section").id);
    """) == []


@pytest.mark.slow
def test_thousands_of_nodes(scratch):
    rows = [made_up_node(n, write__daemon__bytes=128 * MIB, write__daemon__ns=SECOND) for n in range(2048)]
    for row in rows:
        row["timeline"].update(write_bytes=[MIB] * 128, read_bytes=[0] * 128, staged_bytes=[0] * 128, calls=[1] * 128)
    rows[1500]["io"]["write"]["daemon"]["ns"] *= 9
    rows[1500]["host"] = "<b>slow"
    rows[7] = {"node": 7, "host": "n0007", "state": "down"}
    report, text, page = render(scratch, rows[::-1])
    assert report["total"]["timeline"]["write_bytes"] == [2047 * MIB] * 128
    assert len(text.splitlines()) < 70 and "<b>slow" in text and "n0007" in text
    assert page.stat().st_size < 4 * MIB
    assert in_browser(page, """
        const hosts = () => texts("#node-list td.name"), $ = id => document.getElementById(id), seen = [];
        seen.push(hosts().length, texts("#node-list .bad"), document.querySelector("canvas").height);
        $("next").click();
        seen.push(hosts()[0]);
        $("by-ns").click();
        seen.push(hosts()[0]);
        $("filter").value = "n204";
        $("filter").dispatchEvent(new Event("input"));
        return [...seen, $("place").textContent, document.querySelectorAll("*").length < 2000];
    """) == [32, ["down"], 256, "n0032", "<b>slow", "1 to 8 of 8", True]


def test_timelines_of_different_steps_add_up(scratch):
    rows = [made_up_node(0), made_up_node(1)]
    rows[0]["timeline"].update(calls=[1, 2, 3, 4, 5])
    rows[1]["timeline"].update(calls=[10, 20], step_ns=2 * SECOND)
    timeline = render(scratch, rows)[0]["total"]["timeline"]
    assert (timeline["step_ns"], timeline["calls"]) == (2 * SECOND, [13, 27, 5])


@pytest.mark.parametrize("advice, counts, key, too_little", [
    ("small-reads", dict(read__daemon__calls=1999, read__daemon__sizes=[0] * 13 + [1000]), "read__daemon__calls", 2000),
    ("remote-writes", dict(write__daemon__remote_bytes=64 * MIB), "write__daemon__local_bytes", 64 * MIB),
    ("remote-reads", dict(read__daemon__remote_bytes=64 * MIB), "read__daemon__remote_bytes", 64 * MIB - 1),
    ("one-writer", dict(write__daemon__bytes=64 * MIB), "write__passthrough__opens", 1),
    ("one-server", dict(read__served_bytes=64 * MIB), "read__served_bytes", 63 * MIB),
    ("fsync", dict(metadata__fsync__ns=SECOND, metadata__fsync__calls=100), "metadata__fsync__calls", 99),
    ("locks", dict(metadata__lock__ns=SECOND), "read__daemon__ns", SECOND),
    ("metadata", dict(metadata__create__ns=SECOND, opens=10000), "opens", 9999),
])
def test_advice_comes_only_when_the_numbers_call_for_it(scratch, advice, counts, key, too_little):
    for changed, expected in ({}, [advice]), ({key: too_little}, []):
        rows = [made_up_node(0, **{**counts, **changed}), made_up_node(1)]
        assert ids(render(scratch, rows)[0]["advice"]) == expected


def test_advice_on_stores_and_transfers(scratch):
    full = {**made_up_node(0), "used_bytes": 91 * MIB, "free_bytes": 9 * MIB}
    report = render(scratch, [full], unfinished=1, files=10000, bytes=10 * MIB)[0]
    assert ids(report["advice"]) == ["unfinished-transfers", "small-files", "full-store"]
    assert not render(scratch, [{**full, "free_bytes": 11 * MIB}], files=10000, bytes=1000 * MIB)[0]["advice"]
