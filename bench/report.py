"""Results as text, a markdown table and a chart."""

import statistics
from pathlib import Path

from .method import Result
from .row import OURS


def time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.3f} ms"


def _rate(result: Result) -> str:
    rate = result.flops / result.median(OURS)
    if result.counts_bytes:
        return f"{rate / 1e9:.0f} GB/s"
    return f"{rate / 1e12:.0f} TFLOP/s" if rate >= 1e13 else f"{rate / 1e9:.0f} GFLOP/s"


def _share(result: Result) -> str:
    return f"{result.floor / result.median(OURS):.0%}" if result.floor else "-"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def line(result: Result) -> str:
    parts = [f"{result.name:30} {result.phase:8} {_ratio(result.ratio()):>5}x {_rate(result):>12}"]
    parts += [f"{_share(result):>4} of the limit"]
    parts += [f"{name} {time(result.median(name))}" for name in result.seconds]
    parts += [f"[{result.kernel}]"]
    parts += [f"\n    {name} skipped: {why}" for name, why in result.failures.items()]
    parts += [f"\n    {x} DISAGREES by {result.differences[x]:.1e}" for x in result.disagreeing()]
    return "  ".join(parts)


def grouped(results: list[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(f"{result.group}, {result.dtype}, {result.phase}", []).append(result)
    return groups


def geomean(results: list[Result]) -> str:
    ratios = [ratio for result in results if (ratio := result.ratio()) is not None]
    return _ratio(statistics.geometric_mean(ratios) if ratios else None)


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown(results: list[Result]) -> str:
    tables = []
    for title, group in grouped(results).items():
        names = list(dict.fromkeys(name for result in group for name in result.seconds))
        cells = [[title, *names, "of the limit", "ratio"], ["---", *["--:"] * (len(names) + 2)]]
        for result in group:
            times = [time(result.median(x)) if x in result.seconds else "-" for x in names]
            cells.append([result.name, *times, _share(result), _ratio(result.ratio())])
        if len(group) > 1:
            cells.append(["geometric mean", *[""] * (len(names) + 1), f"**{geomean(group)}**"])
        tables.append("".join(f"{table_row(row)}\n" for row in cells))
    return "\n".join(tables)


def chart(results: list[Result], machine: str, path: Path) -> None:
    """One panel per pass, with a bar for each row's ratio."""
    from matplotlib.figure import Figure

    bars: dict[str, dict[str, float]] = {}
    for result in results:
        if (ratio := result.ratio()) is not None:
            label = f"{result.group}: {result.name}, {result.dtype}"
            bars.setdefault(result.phase, {})[label] = ratio
    labels = list(dict.fromkeys(label for ratios in bars.values() for label in ratios))
    figure = Figure(figsize=(4 + 3.5 * len(bars), 1.3 + 0.28 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(bars), sharey=True, squeeze=False)[0]
    for axes, (phase, ratios) in zip(panels, bars.items(), strict=True):
        colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios.values()]
        drawn = axes.barh([labels.index(x) for x in ratios], list(ratios.values()), color=colours)
        axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=phase, xlabel="best peer's time / attnkit's")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(labels)), labels, fontsize=8)
    panels[0].invert_yaxis()
    figure.suptitle(machine)
    figure.savefig(path)
