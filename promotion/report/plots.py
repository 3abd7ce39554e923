"""Charts for the review page, where a version keeps its colour, and for a backtest."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from promotion.arrays import Floats, ratio
from promotion.config import direction, shown_as
from promotion.data.columns import show_time
from promotion.lifecycle.assessment import Calibration
from promotion.lifecycle.records import Candidate, Period
from promotion.lifecycle.state import Round
from promotion.online.blocks import Blocks, lately
from promotion.online.gate import Snapshot
from promotion.report.markdown import colour, number
from promotion.search.space import Trial

GREY, DARK = "#9ba3ac", "#30363d"
# Whatever is drawn in DARK takes the colour of the page's text, which may be light.
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "legend.frameon": False,
} | dict.fromkeys(
    ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], DARK
)
# In inches. At this width, text is still legible in a frame of 320 pixels.
WIDTH, HEIGHT = 4.3, 2.4


@rc_context(STYLE)
def advantage_by_block(blocks: Blocks, margin: float, arm: int) -> str:
    kind = "Part" if blocks.kind == "slices" else blocks.kind.capitalize().removesuffix("s")
    axes = _axes(f"{kind} of the traffic", "Advantage")
    means = np.where(blocks.weights > 0, ratio(blocks.sums, blocks.weights), margin)[arm]
    edges = np.arange(len(blocks) + 1) + 0.5
    axes.axvspan(edges[-1 - lately(blocks)], edges[-1], color=GREY, alpha=0.2, linewidth=0)
    axes.stairs(np.nan_to_num(means), edges, baseline=margin, fill=True, color=colour(arm))
    axes.axhline(margin, color=DARK, linewidth=1, linestyle="--")
    axes.use_sticky_edges = False
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return _svg(axes)


@rc_context(STYLE)
def calibration(curves: Sequence[Calibration], names: Sequence[str], arm: int) -> str:
    axes = _axes("Predicted", "Observed")
    for curve, name, shade in zip(curves, names, (GREY, colour(arm)), strict=True):
        axes.plot(curve.predicted, curve.observed, ".-", color=shade, label=name[:30])
    ends = np.quantile([x for curve in curves for x in curve.predicted], [0, 1])
    axes.plot(ends, ends, color=DARK, linewidth=1, linestyle="--")
    axes.legend(loc="upper left")
    return _svg(axes)


@rc_context(STYLE)
def lifetime(rounds: Sequence[Round], reward: str) -> str:
    """Production's score in each rolling round, with a mark for what the round then did."""
    axes = _axes("End of the round's new rows", reward[:40])
    cuts = [cut for round in rounds if (cut := round.opened.rolling)]
    ends = np.array([cut.until for cut in cuts])
    scores = np.array([round.candidates[0].baseline_score for round in rounds])
    axes.plot(ends, scores, ".-", color=GREY)
    marks = {
        "Refreshed": ([bool(r.winner and r.refreshes) for r in rounds], "^", colour(2)),
        "Promoted": ([bool(r.winner and not r.refreshes) for r in rounds], "o", colour(0)),
        "Looked broken": ([bool(cut.broken) for cut in cuts], "X", colour(3)),
    }
    for name, (where, marker, shade) in marks.items():
        if any(where):
            axes.plot(ends[where], scores[where], marker, color=shade, label=name)
    shown = np.unique(ends[np.linspace(0, len(ends) - 1, 3).round().astype(int)])
    axes.set_xticks(shown, [show_time(end, cuts[0].dated)[:10] for end in shown])
    axes.margins(0.1, 0.25)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", ncols=3, columnspacing=0.5, handletextpad=0, borderpad=0)
    return _svg(axes)


@rc_context(STYLE)
def advantage_over_time(trace: Sequence[Snapshot], margin: float, best: int) -> str:
    axes = _axes("Observations", "Advantage")
    counts = [point.observations for point in trace]
    mean, lower, upper = (
        np.ma.masked_invalid([getattr(point, name) for point in trace])
        for name in ("mean", "lower", "upper")
    )
    for arm in range(mean.shape[1]):
        style: dict[str, Any] = {"color": colour(arm), "zorder": 2 + (arm == best)}
        axes.plot(
            counts,
            mean[:, arm],
            linewidth=2 if arm == best else 1,
            marker="." * (len(trace) < 4),
            **style,
        )
        axes.fill_between(
            counts,
            lower[:, arm],
            upper[:, arm],
            alpha=0.2 if arm == best else 0.04,
            linewidth=0,
            **style,
        )
    axes.axhline(margin, color=DARK, linewidth=1, linestyle="--")
    # The first bounds are so wide that they would flatten everything after them.
    ends = [
        margin,
        *mean.compressed(),
        *lower[len(trace) // 4 :].compressed(),
        *upper[len(trace) // 4 :].compressed(),
    ]
    room = 0.1 * (max(ends) - min(ends)) or 1.0
    axes.set_ylim(min(ends) - room, max(ends) + room)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(axes)


@rc_context(STYLE)
def offline_against_online(candidates: Sequence[Candidate], metric: str) -> str:
    """A row for each candidate, so that no two labels can meet."""
    scored = (arm for arm, c in enumerate(candidates) if c.advantage is not None)
    arms = sorted(scored, key=lambda arm: direction(metric) * (candidates[arm].offline or 0.0))
    shown, rows = [candidates[arm] for arm in arms], np.arange(len(arms))
    height = max(HEIGHT, 0.6 + 0.17 * len(arms))
    axes = _axes("Advantage on traffic", f"Version (offline {metric})", height, left=0.29)
    mean, lower, upper = np.array([(c.advantage, c.lower, c.upper) for c in shown], float).T
    axes.hlines(rows, lower, upper, [*map(colour, arms)], alpha=0.5)
    axes.scatter(mean, rows, color=[*map(colour, arms)])
    axes.set_yticks(rows, [f"{c.version} ({number(c.offline)})" for c in shown])
    axes.set_ylim(-0.6, len(arms) - 0.4)
    axes.locator_params("x", nbins=4)
    return _svg(axes)


@rc_context(STYLE)
def search(
    trials: Sequence[Trial], candidates: Sequence[Candidate], metric: str, threshold: float
) -> str:
    axes = _axes("Trial", f"Offline {shown_as(metric)}")
    numbers, scores = np.array([(trial.number, trial.offline) for trial in trials]).T
    sign = direction(metric)
    good = sign * scores >= sign * threshold
    axes.plot(numbers[~good], scores[~good], ".", color=GREY, fillstyle="none")
    axes.plot(numbers[good], scores[good], ".", color=DARK)
    axes.axhline(threshold, color=DARK, linewidth=1, linestyle="--")
    staged = np.array([(c.trial, c.offline) for c in candidates], dtype=float).reshape(-1, 2)
    for arm, place in enumerate(staged):
        axes.plot(*place, "o", color=colour(arm), markersize=7)
    ends = np.append(sign * np.nanquantile(sign * scores, [0.1, 1]), staged[:, 1])
    if room := 0.1 * np.ptp(ends):
        axes.set_ylim(ends.min() - room, ends.max() + room)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


@rc_context(STYLE)
def traffic_shares(edges: Floats, shares: Floats, along: str) -> str:
    """A chart of `shares` (periods, models), between `edges` that bound the periods."""
    axes = _axes(along, "Share of traffic")
    stacked = np.roll(np.vstack([shares, shares[-1]]), -1, axis=1).T  # production goes on top
    axes.stackplot(
        edges, stacked, step="post", colors=[*map(colour, range(len(stacked) - 1)), GREY]
    )
    axes.margins(0)
    return _svg(axes)


@rc_context(STYLE)
def draw_backtest(periods: Sequence[Period], metric: str, path: Path) -> None:
    """Save a chart of each policy's loss by period, with each round's outcome below it."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(ylabel=metric)
    policies = {
        "never_retrained": ("Never retrained", GREY),
        "retrained": ("Default XGBoost, retrained", DARK),
        "loss": ("This config", colour(0)),
    }
    for field, (name, shade) in policies.items():
        losses = np.array([getattr(period, field) for period in periods], dtype=float)
        axes.plot(losses, marker="o", color=shade, label=name)
    shown = range(0, len(periods), len(periods) // 14 + 1)
    labels = [f"{periods[n].start[:10]}\n{periods[n].outcome}".replace("_", "\n") for n in shown]
    axes.set_xticks(shown, labels, fontsize=7 if len(shown) < 10 else 5)
    axes.legend()
    figure.savefig(path)


def _axes(across: str, up: str, height: float = HEIGHT, left: float = 0.18) -> Axes:
    box = left, 0.45 / height, 0.97 - left, 1 - 0.6 / height
    axes = Figure(figsize=(WIDTH, height)).add_axes(box, xlabel=across, ylabel=up)
    axes.locator_params(nbins=5)
    axes.figure.patch.set_visible(False)
    axes.patch.set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    # `savefig` would draw it twice.
    canvas = FigureCanvasSVG(cast(Figure, axes.figure))
    canvas.print_svg(text, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = text.getvalue()[text.getvalue().index("<svg") :]
    return svg.replace(DARK, "currentColor").replace("'DejaVu Sans', ", "")
