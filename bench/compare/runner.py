"""Runs one workload on one target, in a scratch directory of its own, and leaves no process behind."""
from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
from dataclasses import dataclass
from typing import Any

GRACE_SECONDS = 5
CLEAN_UP_SECONDS = 60


class RunFailed(Exception):
    """A run gave no result; the message says why."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Target:
    name: str
    directory: str
    prefix: list[str]

    def prefix_on(self, node: int) -> list[str]:
        return [word.replace("{node}", str(node)) for word in self.prefix]


@dataclass
class Job:
    stagebench: str
    launcher: list[str]
    ranks: int
    nodes: int  # 0: the launcher places the ranks, and a node is a host
    timeout: float

    def node_of(self, rank: int) -> int:
        return rank % self.nodes if self.nodes else 0


def default_launcher(stagebench: str) -> list[str]:
    """Where two MPIs are installed, plain mpiexec may belong to the other one."""
    version = execute([stagebench, "--version"], CLEAN_UP_SECONDS)
    return [shutil.which("mpiexec.openmpi" if "Open MPI" in version else "mpiexec.mpich") or "mpiexec"]


def stop(process: subprocess.Popen[str]) -> None:
    """TERM goes first, since only the launcher can end the ranks on other hosts."""
    for number in signal.SIGTERM, signal.SIGKILL:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=GRACE_SECONDS)
            return


def execute(command: list[str], timeout: float) -> str:
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
                                   encoding="utf-8", errors="replace", start_new_session=True)
    except OSError as error:
        raise RunFailed(f"cannot start {command[0]}: {error.strerror}") from None
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        stop(process)
        raise RunFailed(f"no result within {timeout:g} s") from None
    except KeyboardInterrupt:
        stop(process)
        raise
    if process.returncode:
        lines = [line for line in errors.splitlines() if line.strip(" -")]
        ours = [line for line in lines if line.startswith("stagebench: ")]
        message = (ours or lines or [f"{command[0]} ended with status {process.returncode}"])[0]
        raise RunFailed(message, process.returncode)
    return output


def command_for(job: Job, target: Target, words: list[str], directory: str) -> list[str]:
    program = [job.stagebench, *words, "--dir", directory, "--json"]
    if job.nodes:
        program += ["--nodes", str(job.nodes)]
    if not any("{node}" in word for word in target.prefix):
        return [*job.launcher, "-n", str(job.ranks), *target.prefix, *program]
    command = list(job.launcher)
    for rank in range(job.ranks):
        command += ["-n", "1", *target.prefix_on(job.node_of(rank)), *program, ":"]
    return command[:-1]


def remove_scratch(job: Job, target: Target, directory: str) -> None:
    """A run that failed cannot clean up, and what it left would slow down or fill up the next."""
    places = {(job.node_of(rank), directory.replace("{rank}", str(rank))) for rank in range(job.ranks)}
    for node, path in sorted(places):
        with contextlib.suppress(RunFailed):
            execute([*target.prefix_on(node), "rm", "-rf", "--", path.replace("{node}", str(node))], CLEAN_UP_SECONDS)


def parse_result(job: Job, output: str) -> dict[str, Any]:
    try:
        # MPI libraries print their warnings on standard output too.
        result: dict[str, Any] = json.JSONDecoder().raw_decode(output, output.index('{"format"'))[0]
    except ValueError:
        raise RunFailed("stagebench printed no result") from None
    if result["ranks"] != job.ranks:
        raise RunFailed(f"the launcher started {result['ranks']} ranks, not {job.ranks}; see --launcher")
    return result


def try_words(job: Job, words: list[str]) -> None:
    """Has stagebench check a workload against the job's ranks, without any I/O."""
    execute(command_for(job, Target("", "", []), [*words, "--dry-run"], "."), max(job.timeout, CLEAN_UP_SECONDS))


def measure(job: Job, target: Target, words: list[str]) -> dict[str, Any]:
    """Returns stagebench's result."""
    directory = os.path.join(target.directory, "stagecompare-" + secrets.token_hex(6))
    try:
        return parse_result(job, execute(command_for(job, target, words, directory), job.timeout))
    except (RunFailed, KeyboardInterrupt) as error:
        if ": wrong data in " not in str(error):  # corrupt files are evidence
            remove_scratch(job, target, directory)
        raise
