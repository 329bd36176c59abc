"""Turns the record of a comparison into rows of medians and ratios, and those into a Markdown table."""
from __future__ import annotations

import math
import re
import statistics
from dataclasses import dataclass
from typing import Any, Dict

# What --json writes: the settings, and under "runs" each run's target, workload, round, and result or error.
Record = Dict[str, Any]

# Phases too short to compare by default.
MINOR_PHASES = re.compile(r"start|tree \w+|hst write|(grid|init) read|\w+ command")


@dataclass
class Cell:
    rates: list[float]
    failed: bool

    @property
    def median(self) -> float | None:
        """None after a failure in any round: a target that is sometimes wrong has no speed."""
        return statistics.median(self.rates) if self.rates and not self.failed else None

    @property
    def missing(self) -> str:
        return "failed" if self.failed else "not run"


@dataclass
class Row:
    workload: str
    phase: str
    unit: str
    cells: list[Cell]  # by target

    def ratio(self, rate: float | None) -> float | None:
        base = self.cells[0].median
        return rate / base if base and rate is not None else None

    def is_best(self, cell: Cell) -> bool:
        """Among the targets after the first, if there are several."""
        others = [other.median or 0 for other in self.cells[1:]]
        return len(others) > 1 and bool(cell.median) and cell.median == max(others)


def figure(value: float, digits: int = 3) -> str:
    """About `digits` significant digits, never with an exponent."""
    decimals = digits - 1 - math.floor(math.log10(float(f"{value:.{digits}g}"))) if value > 0 else 0
    return f"{value:,.{max(decimals, 0)}f}"


def ratio_figure(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else figure(ratio, 2)


def target_names(record: Record) -> list[str]:
    return [target["name"] for target in record["targets"]]


def workload_rows(record: Record, label: str) -> list[Row]:
    names = target_names(record)
    runs = [run for run in record["runs"] if run["workload"] == label]
    failed = {run["target"] for run in runs if "error" in run}
    rows: dict[str, Row] = {}

    def row_for(phase: str, unit: str) -> Row:
        return rows.setdefault(phase, Row(label, phase, unit, [Cell([], name in failed) for name in names]))

    for run in runs:
        for phase in run["result"]["phases"] if "result" in run else []:
            cell = row_for(phase["name"], phase["unit"]).cells[names.index(run["target"])]
            cell.rates.append(phase["rate"]["median"])
    if failed and not rows:
        row_for("", "")
    return list(rows.values())


def make_rows(record: Record, wanted: re.Pattern[str] | None) -> list[Row]:
    rows = [row for workload in record["workloads"] for row in workload_rows(record, workload["label"])]
    if wanted:
        return [row for row in rows if wanted.search(f"{row.workload}: {row.phase}")]
    return [row for row in rows if not MINOR_PHASES.fullmatch(row.phase)]


def method(record: Record) -> str:
    results = [run["result"] for run in record["runs"] if "result" in run]
    rounds = max((run["round"] + 1 for run in record["runs"]), default=0)
    text = f"Median of {rounds} round{'s' * (rounds != 1)}"
    if results:
        ranks, nodes, libraries = results[0]["ranks"], results[0]["nodes"], results[0]["libraries"]
        text += f"; {ranks} rank{'s' * (ranks != 1)} on {nodes} node{'s' * (nodes != 1)}; "
        text += f"{' '.join(libraries['mpi'].replace('Version:', '').split())}, HDF5 {libraries['hdf5']}"
    return text + ("; interrupted." if record["interrupted"] else ".")


def escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def table_line(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def cell_text(row: Row, cell: Cell, is_base: bool) -> str:
    if cell.median is None:
        return cell.missing
    ratio = row.ratio(cell.median)
    if is_base or ratio is None:
        return f"{figure(cell.median)} {row.unit}"
    return f"**{ratio_figure(ratio)}**" if row.is_best(cell) else ratio_figure(ratio)


def workload_lines(record: Record) -> list[str]:
    caches = {"same-node": "on the writer's node", "other-node": "on another node", "bypassed": "O_DIRECT"}
    lines = [table_line(["Workload", "stagebench", "Flushed", "Reads"]), table_line(["---"] * 4)]
    for workload in record["workloads"]:
        results = [run["result"] for run in record["runs"] if run["workload"] == workload["label"] and "result" in run]
        flushed = ("yes" if results[0]["flushed"] else "no") if results else ""
        reads = ", ".join(sorted({caches.get(result["read_cache"], "none") for result in results}))
        lines.append(table_line([escape(workload["label"]), escape(workload["arguments"]), flushed, escape(reads)]))
    return lines


def markdown(record: Record, rows: list[Row]) -> str:
    names = [escape(name) for name in target_names(record)]
    lines = [table_line(["Workload", "Phase", *names]), table_line(["---", "---"] + ["---:"] * len(names))]
    for row in rows:
        cells = [cell_text(row, cell, i == 0) for i, cell in enumerate(row.cells)]
        lines.append(table_line([escape(row.workload), row.phase, *cells]))
    legend = f"Figures with no unit are speeds as a ratio to {names[0]}; higher is faster"
    lines += ["", legend + (", and the best is bold." if len(names) > 2 else "."), method(record), ""]
    lines += workload_lines(record)
    failures = [run for run in record["runs"] if "error" in run]
    if failures:
        lines += ["", "Failed:", ""]
        lines += ["- " + escape(f"{run['workload']} on {run['target']}: {run['error']}") for run in failures]
    return "\n".join(lines) + "\n"
