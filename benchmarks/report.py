"""Results as Markdown tables and as a chart."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

from .cases import TARGETS
from .results import Results, Row, Summary
from .tables import table_line

_CASE_COLUMNS = {
    "Group": 17,
    "Case": 72,
    "Ratio": 6,
    "Layer ms": 8,
    "Function ms": 11,
    "Rival ms": 17,
    "Floor ms": 15,
    "Peak MB": 7,
}
_GROUP_COLUMNS = {"Group": 14, "Cases": 5, "Geometric mean": 14, "Target": 6, "Worst": 6, "Least allowed": 13, "Met": 3}
_FAST_GROUP_COLUMNS = {"ndnn in fast precision, against": 38, **_GROUP_COLUMNS, "Group": 17}
_ERROR_COLUMNS = {"Case in fast precision": 48, "Each contender's ms (and error); the peers are in float32": 120}
_RIVALS = {
    None: "the fastest peer in float32",
    "float32": "ndnn in float32",
    "openvino-default": "OpenVINO at its default precision",
}


def _line(cells: Iterable[object], columns: dict[str, int]) -> str:
    return table_line(f"{cell!s:<{width}}" for cell, width in zip(cells, columns.values(), strict=True))


def _header(columns: dict[str, int]) -> str:
    return _line(columns, columns) + "\n" + _line(("-" * width for width in columns.values()), columns)


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{float(f'{seconds * 1e3:.3g}'):g}"


CASE_HEADER = _header(_CASE_COLUMNS)


def case_line(row: Row) -> str:
    peer = row.rival(TARGETS[row.group])
    cells = [
        row.group,
        row.name,
        "" if row.ratio is None else f"{row.ratio:.2f}x",
        _milliseconds(row.seconds.get("layer")),
        _milliseconds(row.seconds.get("function")),
        f"{_milliseconds(row.seconds[peer])} {peer}" if peer else "",
        f"{_milliseconds(row.floor)} {row.limit}",
        "" if row.peak_bytes is None else f"{row.peak_bytes / 1e6:.1f}",
    ]
    return _line(cells, _CASE_COLUMNS)


def verdict(row: Row) -> str:
    return f"{'FAILED' if row.failed else 'ok':<6} {row.group:<17} {row.name}"


def _table(rows: list[list[object]], columns: dict[str, int]) -> list[str]:
    return [_header(columns), *(_line(cells, columns) for cells in rows)] if rows else []


def _group_cells(group: Summary) -> list[object]:
    figures = (group.geomean, group.target.geomean, min(group.ratios), group.target.worst)
    return [group.group, len(group.ratios), *(f"{x:.2f}x" for x in figures), "yes" if group.met else "no"]


def _error_cells(row: Row) -> list[object]:
    """From the fastest contender to the slowest."""
    names = sorted(row.seconds, key=row.seconds.__getitem__)
    times = (f"{name} {_milliseconds(row.seconds[name])} ({row.errors.get(name, math.nan):.0e})" for name in names)
    return [row.name, ", ".join(times)]


def _at_full_precision(results: Results) -> list[Summary]:
    return [group for group in results.summaries() if not group.is_fast]


def summary(results: Results) -> str:
    """The tables of groups, the contenders that round or were left out, and the set-up."""
    fast = [group for group in results.summaries() if group.is_fast]
    tables = [
        _table([_group_cells(group) for group in _at_full_precision(results)], _GROUP_COLUMNS),
        _table([[_RIVALS[group.target.rival], *_group_cells(group)] for group in fast], _FAST_GROUP_COLUMNS),
        _table([_error_cells(row) for row in results.rows if row.is_fast and row.seconds], _ERROR_COLUMNS),
    ]
    failures = [f"- {name} failed {row.name}: {why}" for row in results.rows for name, why in row.failures.items()]
    rounded = [
        f"- {name} runs {row.name} in {_milliseconds(row.seconds.get(name))} ms, with an error of {error:.1e}; "
        f"ndnn takes {_milliseconds(row.seconds.get(row.ours or ''))} ms"
        for row in results.rows
        for name, error in row.errors.items()
        if not row.is_fast
    ]
    setup = ["; ".join(f"{key}: {value}" for key, value in results.setup.items())]
    return "\n\n".join("\n".join(lines) for lines in (*tables, rounded, failures, setup) if lines)


def markdown(results: Results) -> str:
    notes = (
        "A ratio is the rival's time over that of ndnn's layer, or of its function where there is no layer.\n"
        "The rival is the fastest peer. In the groups named fast, ndnn runs in fast precision and the rival does not;\n"
        "in fast-products, the rival is ndnn in float32.\n"
        "An FMA floor counts the operations of direct convolution, so Winograd can come in under it.\n"
        "Peak memory is what ndnn allocates to prepare and to make its first call, the result included."
    )
    cases = "\n".join([CASE_HEADER, *map(case_line, results.rows)])
    return "\n\n".join([summary(results), notes, cases]) + "\n"


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = _at_full_precision(results)
    figure = Figure(figsize=(8, 1.3 + 0.28 * len(groups)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    axes.axvline(1, color="0.3", linewidth=1)
    ratios, lines = zip(*((ratio, i) for i, group in enumerate(groups) for ratio in group.ratios), strict=True)
    axes.scatter(ratios, lines, s=18, color="tab:blue", alpha=0.45, linewidths=0, label="one case")
    means = [group.geomean for group in groups]
    axes.scatter(means, range(len(groups)), s=50, marker="D", color="tab:orange", label="geometric mean")
    for line in range(0, len(groups), 2):
        axes.axhspan(line - 0.5, line + 0.5, color="0.96", zorder=0)
    axes.set_yticks(range(len(groups)), [f"{group.target.title}  {group.geomean:.1f}x" for group in groups])
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 50, 100) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.set_xlabel("The fastest peer's time over ndnn's")
    axes.set_title(f"{results.setup['CPU']}, {results.setup['threads']} threads", loc="left")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def write(results: Results, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    results.save(Path(f"{stem}.json"))
    Path(f"{stem}.md").write_text(markdown(results))
    if _at_full_precision(results):
        draw_chart(results, Path(f"{stem}.png"))
