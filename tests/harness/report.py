"""What the report's tests share: asking a job, making up nodes, and opening a page in Chromium."""

import html
import json
import os
import re
import shutil

import pytest

from harness.host import BUILD, run

KIB, MIB, SECOND = 1 << 10, 1 << 20, 10**9


def report_of(job, *options, status=0):
    return json.loads(job.stagectl("report", job.mounts[0], "--json", *options, status=status).stdout)


def ids(remarks):
    return [remark["id"] for remark in remarks]


def write(path, size, count, offset=0, flags=0):
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    try:
        for i in range(count):
            assert os.pwrite(fd, bytes(size), offset + i * size) == size
    finally:
        os.close(fd)


def no_io():
    moved = {"bytes": 0, "local_bytes": 0, "remote_bytes": 0}
    return {"daemon": {**moved, "calls": 0, "ns": 0, "sizes": []}, "staging": moved, "served_bytes": 0,
            "passthrough": {"opens": 0, "bytes": 0}, "preload": {"grants": 0, "calls": 0, "granted_bytes": 0}}


def made_up_node(number, **counts):
    """A row as a daemon sends it. A count's name is its path below "io", with "__" for each dot."""
    row = {"node": number, "host": f"n{number:04}", "state": "up", "elapsed_ns": 128 * SECOND, "used_bytes": 0,
           "free_bytes": 1 << 40, "io": {way: no_io() for way in ("write", "read")},
           "timeline": {"step_ns": SECOND, **{key: [0] for key in ("write_bytes", "read_bytes", "staged_bytes",
                                                                   "calls")}}}
    for path, value in counts.items():
        *parents, last = path.split("__")
        place = row["io"]
        for key in parents:
            place = place.setdefault(key, {})
        place[last] = value
    return row


def render(directory, rows, **transfers):
    """Returns the JSON, the text, and the page's path."""
    reply = {"mount": "/tmp/bb", "files": [], "transfers": {"count": 0, "latest": [], **transfers}}
    paths = [directory / name for name in ("report.json", "report.txt", "report.html")]
    run(BUILD / "tests/tools/report/render", *paths, input=json.dumps({"rows": rows, "reply": reply}))
    return json.loads(paths[0].read_text()), paths[1].read_text(), paths[2]


def in_browser(page, script):
    """Opens the page, runs `script` after the page's own, and returns what that returns."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium")
    copy = page.with_name("probed.html")
    copy.write_bytes(page.read_bytes() + f"""<script>
        const texts = selector => [...document.querySelectorAll(selector)].map(element => element.textContent);
        let answer;
        try {{ answer = (() => {{ {script} }})(); }} catch (error) {{ answer = String(error); }}
        document.documentElement.replaceChildren(Object.assign(document.createElement("output"),
                                                               {{ textContent: JSON.stringify(answer) }}));
        </script>""".encode())
    done = run(chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
               "--disable-background-networking", "--disable-component-update", "--no-proxy-server",
               "--host-resolver-rules=MAP * ~NOTFOUND", "--disable-breakpad",
               *(["--no-sandbox"] if os.geteuid() == 0 else []), f"--user-data-dir={page.parent / 'profile'}",
               "--dump-dom", copy.as_uri(), env={"HOME": page.parent})
    return json.loads(html.unescape(re.search("<output>(.*)</output>", done.stdout, re.DOTALL)[1]))
