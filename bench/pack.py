"""Packs the modules of stagecompare into one executable file: pack.py VERSION OUTPUT MODULE..."""
import sys
import zipfile
from pathlib import Path

START = "import sys\nfrom compare.cli import main\nsys.exit(main({!r}))\n"


def pack(version: str, output: str, *modules: str) -> None:
    with open(output, "wb") as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w") as archive:
            # A bare ZipInfo carries a fixed date, so that builds are reproducible.
            archive.writestr(zipfile.ZipInfo("__main__.py"), START.format(version))
            for module in map(Path, modules):
                archive.writestr(zipfile.ZipInfo("compare/" + module.name), module.read_bytes())
    Path(output).chmod(0o755)


if __name__ == "__main__":
    pack(*sys.argv[1:])
