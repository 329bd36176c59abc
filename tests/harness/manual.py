"""Reads the manual's Markdown: its examples, and its links."""

import re

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def pages(top):
    """The manual below `top`, which is the source tree or an installation's share/doc/stagefs."""
    return [top / "README.md", top / "CHANGELOG.md", *sorted((top / "docs").rglob("*.md"))]


def shell_examples(page):
    return [text for language, text in FENCED.findall(page.read_text()) if language == "sh"]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)}


def links(page):
    """(file, anchor or "") for each relative link."""
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]
    return [(page.parent / name if name else page, anchor) for name, _, anchor in targets]


def dead_links(top):
    return [f"{page.relative_to(top)}: {file.name}#{anchor}" for page in pages(top) for file, anchor in links(page)
            if not file.is_file() or (anchor and anchor not in anchors(file))]
