"""Draws our speed over each peer's, with its quartiles and its target."""

from collections.abc import Sequence
from pathlib import Path

from tools.bench.report import Ratio

_MET, _MISSED, _INK = "#2b7bba", "#d98032", "#333333"


def draw(ratios: Sequence[Ratio], caption: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text and ids are fixed, so the file is small and changes only with the figures.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench", "font.size": 9})
    figure = Figure(figsize=(8.5, 1.2 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for y, ratio in enumerate(ratios):
        assert ratio.target is not None
        goal = 1 / ratio.target.ratio if ratio.target.of_time else ratio.target.ratio
        axes.barh(y, ratio.speed - 1, left=1, height=0.62, color=_MET if ratio.met else _MISSED)
        axes.plot(ratio.quartiles, [y, y], color=_INK, linewidth=1)
        axes.plot(goal, y, marker="D", markersize=4, color="white", markeredgecolor=_INK)
        right = max(ratio.speed, ratio.quartiles[1], goal, 1)
        axes.annotate(
            f"{ratio.speed:.2f}", (right, y), (6, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(ratios)), [f"{r.title} vs {r.rival}" for r in ratios])
    axes.axvline(1, color=_INK, linewidth=0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Times as fast. Line: quartiles. Diamond: target. Orange: missed.")
    figure.suptitle(caption, fontsize=10)
    figure.savefig(path, metadata={"Date": None})
