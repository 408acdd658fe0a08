"""Lines of Markdown tables. This imports no kernels, so that cores.py can use it before it makes its simulator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def table_line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table_head(titles: Sequence[str]) -> str:
    return f"{table_line(titles)}\n{'|---' * len(titles)}|"
