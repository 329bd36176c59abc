#!/usr/bin/env python3
"""Runs a task for each file, on the node that holds most of it: one task at a time on each node."""

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def ask(*words: str) -> Any:
    done = subprocess.run(["stagectl", *words, "--json"], stdout=subprocess.PIPE)
    return sys.exit(1) if done.returncode else json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher", default="srun --overlap -N1 -n1 -w {host}", help="runs its arguments on {host}")
    parser.add_argument("--task", required=True, help="a command, which gets the file as its last argument")
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    paths = [str(file.absolute()) for file in options.files]
    all_nodes = ask("status", paths[0])["nodes"]
    queues: dict[str, list[str]] = {}
    for file in ask("where", *paths):
        # Of the nodes that hold most, the least busy. A file that no node holds may go to any.
        nodes = file["nodes"] or all_nodes
        best = max(nodes, key=lambda node: (node.get("bytes", 0), -len(queues.get(node["host"], []))))
        queues.setdefault(best["host"], []).append(file["path"])

    def work(host: str) -> bool:
        launcher = [word.replace("{host}", host) for word in shlex.split(options.launcher)]
        return all([subprocess.call([*launcher, *shlex.split(options.task), path]) == 0 for path in queues[host]])

    with ThreadPoolExecutor(len(queues)) as pool:
        sys.exit(0 if all(pool.map(work, queues)) else 1)


if __name__ == "__main__":
    main()
