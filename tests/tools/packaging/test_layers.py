"""tools/check-layers refuses what would tangle the source."""

import subprocess

import pytest

from harness.host import SOURCE

SOUND = {"fs/base/a.h": [], "fs/base/b.h": ["fs/base/a.h"], "fs/base/a.c": ["fs/base/a.h"],
         "fs/loop/c.h": [], "fs/net/d.c": ["fs/base/b.h", "fs/loop/c.h"]}


@pytest.mark.parametrize("added, complaint", [
    ({}, ""),
    ({"fs/base/a.c": ["fs/base/b.h"]}, "a cycle of includes"),
    ({"fs/base/b.c": ["fs/loop/c.h"]}, "fs/base/b.c: fs/base may not include fs/loop/c.h"),
    ({"fs/new/e.c": []}, "fs/new/e.c: its folder has no place in the layers"),
], ids=["sound", "cycle", "upwards", "unknown_folder"])
def test_only_a_layered_tree_without_cycles_passes(tmp_path, added, complaint):
    for path, headers in {**SOUND, **added}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("".join(f'#include "{header}"\n' for header in headers))
    result = subprocess.run([SOURCE / "tools/check-layers", tmp_path], capture_output=True, text=True)
    assert result.returncode == (1 if complaint else 0)
    assert complaint in result.stderr
