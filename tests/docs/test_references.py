"""The manual leads only to what exists, and so does what the code says of the manual."""

import re
import runpy

from harness import manual
from harness.host import BUILD, SOURCE, run

CODE_FOLDERS = ["fs", "staging", "tools", "bench", "tests"]


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    (tmp_path / "README.md").write_text("# The `top`\n[a](#the-top) [b](#end) [c](gone.md) [d](CHANGELOG.md)\n")
    (tmp_path / "CHANGELOG.md").touch()
    assert manual.dead_links(tmp_path) == ["README.md: README.md#end", "README.md: gone.md#"]


def test_every_link_in_the_tree_leads_somewhere():
    assert manual.dead_links(SOURCE) == []


def test_every_link_in_the_installed_manual_leads_somewhere(tmp_path):
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--quiet", "--destdir", tmp_path)
    (installed,) = tmp_path.glob("**/share/doc/stagefs")
    assert len(manual.pages(installed)) == len(manual.pages(SOURCE))
    assert manual.dead_links(installed) == []


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in manual.links(SOURCE / "README.md")}
    assert set(manual.pages(SOURCE)) - linked == {SOURCE / "README.md"}


def test_the_source_files_that_the_manual_names_exist():
    pattern = rf"`((?:{'|'.join(CODE_FOLDERS)})/[\w./-]*)[` ]"
    named = {path for page in (SOURCE / "docs").rglob("*.md") for path in re.findall(pattern, page.read_text())}
    assert named and [path for path in sorted(named) if not (SOURCE / path).exists()] == []


def test_the_pages_that_the_code_names_exist():
    named = run("grep", "-rIohE", r"\bdocs/[a-z/-]+\.md", *CODE_FOLDERS, cwd=SOURCE).stdout.split()
    assert named and [path for path in named if not (SOURCE / path).exists()] == []


def test_the_table_of_folders_is_the_one_that_is_enforced():
    rows = re.findall(r"^\| `([a-z/]+)` \|.*\|(.*)\|$", (SOURCE / "docs/internals/design.md").read_text(), re.MULTILINE)
    layers = runpy.run_path(str(SOURCE / "tools/check-layers"))["LAYERS"]
    assert {folder: re.findall("`(.*?)`", uses) for folder, uses in rows} == layers
