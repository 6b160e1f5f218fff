"""What the parts of gpu.py find, and the verdicts and Markdown tables that follow from it."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

OURS = "credmech"


@dataclass
class Figure:
    """One tool's time for one piece of work, and its result.

    Args:
        target: How many times faster than this peer credmech is meant to be.
        tolerance: How far a peer's `values` may lie from credmech's, as a share of their norm.
        first: Seconds for credmech's first call, with the engine's checks.
        fault: Why the figure does not count.
    """

    work: str
    tool: str
    target: float | None = None
    tolerance: float = 0.0
    seconds: float | None = None
    first: float | None = None
    values: list[float] = field(default_factory=list)
    note: str = ""
    fault: str | None = "not measured"


Case = tuple[Figure, Callable[[Figure], Callable[[], Any]]]
"""A figure, and the function that fills it in and returns the call that it timed."""


@dataclass
class Findings:
    """All that a part has found so far. It is saved at each step, as the part may be stopped."""

    figures: list[Figure] = field(default_factory=list)
    summary: str = ""
    faults: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Findings":
        if not path.exists():
            return cls()
        saved = json.loads(path.read_text())
        return cls(
            [Figure(**figure) for figure in saved["figures"]], saved["summary"], saved["faults"]
        )


def distance(ours: Figure, peer: Figure) -> float:
    """The norm of the results' difference over that of the peer's; NaN if there is none."""
    if len(ours.values) != len(peer.values) or not any(peer.values):
        return np.nan
    difference = np.subtract(ours.values, peer.values)
    return float(np.linalg.norm(difference) / np.linalg.norm(peer.values))


def verdict(ours: Figure | None, peer: Figure | None) -> tuple[str, bool]:
    """The verdict on a row, and whether the row passes. A missed speed target still passes."""
    if faults := [
        f"{figure.tool}: {figure.fault}" for figure in (ours, peer) if figure and figure.fault
    ]:
        return "; ".join(faults), False
    if ours is None or peer is None:
        return "not compared", True
    if not distance(ours, peer) <= peer.tolerance:
        return "**results differ**", False
    if peer.target is None:
        return "results agree", True
    return ("met" if peer.seconds / ours.seconds >= peer.target else "missed"), True


def pairs(figures: Sequence[Figure]) -> list[tuple[Figure | None, Figure | None]]:
    """Each peer's figure beside credmech's for the same work; None for a part that was not run."""
    rows = []
    for work in dict.fromkeys(figure.work for figure in figures):
        tools = {figure.tool: figure for figure in figures if figure.work == work}
        ours = tools.pop(OURS, None)
        rows += [(ours, peer) for peer in tools.values() or [None]]
    return rows


def figure_table(figures: Sequence[Figure]) -> str:
    rows = []
    for ours, peer in pairs(figures):
        speed = apart = ""
        if ours and peer and ours.seconds and peer.seconds:
            speed = f"{peer.seconds / ours.seconds:.2f}×"
            speed += f" (first call {peer.seconds / ours.first:.2f}×)" if ours.first else ""
            apart = f"{distance(ours, peer):.1e} (limit {peer.tolerance:g})"
        target = f"{peer.target:g}×" if peer and peer.target else ""
        times = [_time(ours), peer.tool if peer else "", _time(peer)]
        rows.append([(ours or peer).work, *times, speed, target, apart, verdict(ours, peer)[0]])
    head = ["Work", OURS, "Peer", "Its time", "Speed-up", "Target", "Results apart", "Verdict"]
    return markdown(head, rows)


def markdown(head: list[str], rows: Iterable[list[str]]) -> str:
    cells = [[" ".join(cell.replace("|", r"\|").split()) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *cells])


def _time(figure: Figure | None) -> str:
    if figure is None or figure.seconds is None:
        return ""
    seconds = figure.seconds
    shown = f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
    return f"{shown} ({figure.note})" if figure.note else shown
