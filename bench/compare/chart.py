"""Draws the rows as SVG: a panel of bars for each target after the first, all on one logarithmic scale."""
from __future__ import annotations

import math
from xml.sax.saxutils import escape

from .table import Cell, Row, figure, ratio_figure

FONT_SIZE = 12
LETTER_WIDTH = 7.4  # generous, since the viewer picks the font
ROW_HEIGHT = 19
MARGIN = 16
TOP = 112
RATE_WIDTH = 124
FIGURE_WIDTH = 50
PANEL_GAP = 18
PANELS_WIDTH = 620  # shared by the panels, as long as each stays readable
SLOWER, FASTER, INK, FAINT, GRID, BAND, ALARM = (
    "#d9822b", "#2b7bba", "#1c1c1c", "#666666", "#d4d4d4", "#f3f4f6", "#b3261e")


def width_of(text: str) -> float:
    return LETTER_WIDTH * len(text)


def text(x: float, y: float, words: str, anchor: str = "start", fill: str = INK, bold: bool = False,
         size: int = FONT_SIZE) -> str:
    shown = escape("".join(letter if letter.isprintable() else "?" for letter in words))
    weight = ' font-weight="bold"' if bold else ""
    style = f'text-anchor="{anchor}" fill="{fill}" font-size="{size}"{weight}'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{shown}</text>'


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}"/>'


class Panel:
    """One target's column: its ratios as figures, then as bars that start at 1."""

    def __init__(self, left: float, width: float, low: float, high: float) -> None:
        self.left, self.width, self.low, self.high = left, width, low, high

    def x_of(self, ratio: float) -> float:
        share = math.log(min(max(ratio, self.low), self.high) / self.low) / math.log(self.high / self.low)
        return self.left + FIGURE_WIDTH + share * (self.width - FIGURE_WIDTH)

    def ticks(self) -> list[float]:
        factors = (1, 2, 5) if self.high / self.low <= 20 else (1,)
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        every = [factor * 10.0 ** power for power in powers for factor in factors]
        return [tick for tick in every if self.low * 0.999 <= tick <= self.high * 1.001]

    def frame(self, name: str, bottom: float) -> list[str]:
        parts = [text(self.left + self.width / 2, TOP - 26, name, "middle", bold=True),
                 box(self.left - PANEL_GAP * 0.8, TOP, PANEL_GAP * 0.6, bottom - TOP, "#ffffff"),
                 box(self.left, TOP - 21, self.width, 1, INK)]
        labelled = [self.x_of(1)]
        for tick in sorted(self.ticks(), key=lambda tick: abs(math.log(tick))):
            x, label = self.x_of(tick), f"{tick:g}"
            parts.append(box(x - 0.5, TOP, 1, bottom - TOP, FAINT if tick == 1 else GRID))
            if tick == 1 or all(abs(x - other) > 5 * len(label) + 4 for other in labelled):
                labelled.append(x)
                parts += [text(x, y, label, "middle", FAINT, size=10) for y in (TOP - 6, bottom + 13)]
        return parts

    def bar(self, row: Row, cell: Cell, y: float) -> list[str]:
        ratio, right = row.ratio(cell.median), self.left + FIGURE_WIDTH - 6
        if ratio is None:
            words = cell.missing if cell.median is None else f"{figure(cell.median)} {row.unit}"
            return [text(self.left + 8, y + 14, words, fill=ALARM if cell.failed else FAINT)]
        start, end = sorted((self.x_of(1), self.x_of(ratio)))
        slowest, fastest = (self.x_of(row.ratio(rate) or 0) for rate in (min(cell.rates), max(cell.rates)))
        return [text(right, y + 14, ratio_figure(ratio), "end", bold=row.is_best(cell)),
                box(start, y + 4, max(end - start, 1), ROW_HEIGHT - 8, SLOWER if ratio < 1 else FASTER),
                box(slowest, y + ROW_HEIGHT / 2 - 0.6, fastest - slowest, 1.2, INK)]


def make_panels(names: list[str], rows: list[Row], left: float) -> list[Panel]:
    ratios = [ratio for row in rows for cell in row.cells[1:] for ratio in map(row.ratio, cell.rates) if ratio]
    low, high = min(ratios + [0.5]) / 1.1, max(ratios + [2.0]) * 1.1
    width = max(PANELS_WIDTH / len(names), 150, *(width_of(name) * 1.1 for name in names))
    return [Panel(left + i * (width + PANEL_GAP), width, low, high) for i in range(len(names))]


def row_labels(row: Row, y: float, phase_left: float, rate_right: float) -> list[str]:
    base = row.cells[0]
    rate = base.missing if base.median is None else f"{figure(base.median)} {row.unit}"
    return [text(phase_left, y + 14, row.phase), text(rate_right, y + 14, rate, "end", ALARM if base.failed else FAINT)]


def svg(targets: list[str], rows: list[Row], method: str) -> str:
    base, *names = targets
    notes = ["Logarithmic scale: orange is slower, blue is faster. Black lines span the rounds"
             + ("; a row's best is bold." if len(names) > 1 else "."), method]
    phase_left = MARGIN + max((width_of(row.workload) * 1.1 for row in rows), default=0) + 8
    rate_right = phase_left + max((width_of(row.phase) for row in rows), default=0) + max(RATE_WIDTH, width_of(base))
    panels = make_panels(names, rows, rate_right + PANEL_GAP)
    width, bottom = panels[-1].left + panels[-1].width + MARGIN, TOP + ROW_HEIGHT * len(rows)
    bands, marks, groups = [], [], 0

    for i, row in enumerate(rows):
        y = TOP + i * ROW_HEIGHT
        if i == 0 or rows[i - 1].workload != row.workload:
            groups += 1
            marks.append(text(MARGIN, y + 14, row.workload, bold=True))
        if groups % 2:
            bands.append(box(MARGIN / 2, y, width - MARGIN, ROW_HEIGHT, BAND))
        marks += row_labels(row, y, phase_left, rate_right)
        for panel, cell in zip(panels, row.cells[1:]):
            marks += panel.bar(row, cell, y)

    title, height = f"Speed as a ratio to {base}", bottom + 28
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="Helvetica, Arial, sans-serif" role="img">',
        box(0, 0, width + 1, height, "#ffffff"),
        text(MARGIN, 26, title, bold=True, size=16),
        *(text(MARGIN, 45 + 16 * i, note, fill=FAINT) for i, note in enumerate(notes)),
        text(rate_right, TOP - 26, base, "end", bold=True),
        *bands,
        *(part for panel, name in zip(panels, names) for part in panel.frame(name, bottom)),
        *marks,
        "</svg>\n"])
