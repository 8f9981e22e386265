"""The headline ratios as one bar chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.section import Target

# The chart brings its own paper, as no one colour of text reads well on both white and black.
PAPER, INK, FAINT, RULE, BAR = "#fbfbf9", "#1f2328", "#59636e", "#d8dadd", "#2f6fb5"
STYLE = {"svg.hashsalt": "pgmbm", "font.size": 10, "text.color": INK, "xtick.color": FAINT}


def draw(targets: Sequence[Target], cores: int, path: Path) -> None:
    """Bars start at 1x, the peer's speed, on a log scale."""
    with rc_context(STYLE):
        figure = Figure((8.4, 1.0 + 0.48 * len(targets)), facecolor=PAPER, layout="constrained")
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)
        axes = figure.add_subplot(facecolor=PAPER, xscale="log")
        values = [target.value for target in targets]
        axes.barh(range(len(values)), [v - 1 for v in values], 0.55, left=1, color=BAR, zorder=2)
        for place, target in enumerate(targets):
            label = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
            work = target.work[0].upper() + target.work[1:]
            axes.annotate(work, (0, place), (-8, 2), ha="right", **label)
            beside = f"beside {target.beside}"
            axes.annotate(beside, (0, place), (-8, -9), ha="right", color=FAINT, size=8.5, **label)
            end = (max(target.value, 1), place)
            axes.annotate(
                target.shown, end, (5, 0), textcoords="offset points", va="center", weight="bold"
            )
        ticks = [1, 2, 5, 10, 20, 50, 100, 200, 500]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set(xlim=(min(1, *values), 2 * max(1, *values)), ylim=(len(values) - 0.5, -0.5))
        axes.set_yticks([])
        axes.tick_params(which="both", length=0)
        axes.minorticks_off()
        axes.grid(axis="x", color=RULE)
        axes.spines[:].set_visible(False)
        title = f"pgmbm's speed as a multiple of each peer's, on {cores} cores (log scale)"
        figure.suptitle(title, weight="bold", size=11)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
