"""The report's figures."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from unbitrium_flwr.metrics import BAND_EDGES, Severity
from unbitrium_flwr.report.runs import StoredRun
from unbitrium_flwr.report.statistics import CONFIDENCE, ArmSummary

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "text.parse_math": False,  # Users' names stay text.
    "svg.fonttype": "none",
    "svg.hashsalt": "unbitrium-flwr",
    "pdf.fonttype": 42,
}
_COLOURS = ("#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_BANDS = ("#f2f8f2", "#e4f1e4", "#fdf6dd", "#fde6d0", "#fad7d7")
_LEVERS = {
    "control-lr-scale": ("learning rate factor", "-"),
    "control-epochs-scale": ("epochs factor", "--"),
    "control-mu": ("mu", ":"),
}
_LEGEND_COLUMNS = 4


def arm_colours(arms: Sequence[str], baseline: str) -> dict[str, Any]:
    """Give the baseline black, and the other arms colours that colour-blind readers can tell."""
    ordered = [baseline, *(arm for arm in dict.fromkeys(arms) if arm != baseline)]
    palette = [*_COLOURS, *colormaps["tab20"](range(20))]
    return {arm: palette[index % len(palette)] for index, arm in enumerate(ordered)}


def render(figure: Figure, kind: str) -> bytes:
    """Return the figure as "svg" or "pdf", with no date in it."""
    content = BytesIO()
    figure.savefig(
        content, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None}
    )
    figure.set_layout_engine("none")  # The next format reuses the layout.
    return content.getvalue()


def differences(summaries: Sequence[ArmSummary], baseline: str, colours: dict[str, Any]) -> Figure:
    """Plot each arm's paired difference from the baseline, with its interval."""
    compared = [(s, s.difference) for s in summaries if s.difference is not None]
    figure = Figure(figsize=(9, 0.9 + 0.28 * len(compared)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="#888888", linewidth=1)
    for place, (summary, difference) in enumerate(compared):
        colour = colours[summary.arm]
        axes.plot(difference.mean * 100, place, "o", color=colour)
        if difference.low is not None and difference.high is not None:
            axes.plot([difference.low * 100, difference.high * 100], [place, place], color=colour)
    labels = [", ".join(filter(None, [s.cell_label, s.arm])) for s, _ in compared]
    axes.set_yticks(range(len(compared)), labels)
    axes.set_ylim(len(compared) - 0.5, -0.5)
    axes.set_xlabel(f"Final accuracy minus that of {baseline} (points, {CONFIDENCE:.0%} intervals)")
    return figure


def curves(runs: Sequence[StoredRun], colours: dict[str, Any]) -> Figure:
    """Plot accuracy and drift by round for one cell, and the controllers' decisions."""
    arms: dict[str, list[StoredRun]] = {}
    for run in runs:
        arms.setdefault(run.plan.arm, []).append(run)
    steered = {arm: own for arm, own in arms.items() if own[0].plan.settings["controller"] != "off"}
    handles = [Line2D([], [], color=colours[arm], label=arm) for arm in arms]

    # Fixed margins draw in half the time that a layout engine takes.
    legend_inches = 0.2 * -(-(len(arms) + 1 + len(_LEVERS) * bool(steered)) // _LEGEND_COLUMNS)
    height = 3.3 + legend_inches
    figure = Figure(figsize=(12 if steered else 9, height))
    margins = {"left": 0.055, "right": 0.985, "wspace": 0.22, "top": 1 - 0.3 / height}
    accuracy, drift, *control = figure.subplots(
        1, 3 if steered else 2, gridspec_kw=margins | {"bottom": (0.6 + legend_inches) / height}
    )
    for arm, own in arms.items():
        _plot_over_seeds(accuracy, [_accuracies(run) for run in own], colours[arm])
        _plot_over_seeds(drift, [run.series("relative-drift-mean") for run in own], colours[arm])
    accuracy.set_title("Test accuracy")
    accuracy.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    handles += _mark_events(drift, runs, colours)
    _draw_bands(drift)
    for axes in control:
        handles += _plot_levers(axes, steered, colours)
    last_round = max(run.plan.settings["num-server-rounds"] for run in runs)
    for axes in figure.axes:
        axes.set(xlabel="Round", xlim=(0, last_round * 1.01))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    labels = [str(handle.get_label()) for handle in handles]
    figure.legend(handles, labels, loc="lower center", ncols=_LEGEND_COLUMNS, frameon=False)
    return figure


def _accuracies(run: StoredRun) -> dict[int, float]:
    """A stopped run keeps its last score, or the mean would jump when it drops out."""
    scores, settings = run.series("accuracy"), run.plan.settings
    if run.outcome["status"] == "stopped":
        last = run.outcome["rounds"]
        later = [
            r for r in range(last, settings["num-server-rounds"]) if r % settings["eval-every"] == 0
        ]
        scores |= dict.fromkeys([*later, settings["num-server-rounds"]], scores[last])
    return scores


def _plot_over_seeds(axes: Axes, seeds: list[dict[int, float]], colour: Any) -> None:
    rounds = sorted({number for series in seeds for number in series})
    if rounds:
        values = np.array([[series.get(number, np.nan) for number in rounds] for series in seeds])
        marker = "o" if len(rounds) == 1 else ""
        axes.plot(rounds, np.nanmean(values, 0), color=colour, linewidth=1.4, marker=marker)
        low, high = np.nanmin(values, 0), np.nanmax(values, 0)
        axes.fill_between(rounds, low, high, color=colour, alpha=0.12, linewidth=0)


def _mark_events(axes: Axes, runs: Sequence[StoredRun], colours: dict[str, Any]) -> list[Line2D]:
    handles = []
    events = (("control-discarded", "x", "discarded round"), ("drift-stopped", "s", "early stop"))
    for metric, marker, label in events:
        points = [
            (row["round"], row["relative-drift-mean"], colours[run.plan.arm])
            for run in runs
            for row in run.rounds
            if row.get(metric) and "relative-drift-mean" in row
        ]
        if points:
            rounds, drifts, point_colours = zip(*points, strict=True)
            axes.scatter(rounds, drifts, color=point_colours, marker=marker, s=24, zorder=3)
            handles.append(Line2D([], [], color="#555555", marker=marker, ls="", label=label))
    return handles


def _draw_bands(axes: Axes) -> None:
    lowest, highest = (axes.dataLim.minposy, axes.dataLim.y1) if axes.has_data() else (1.0, 1.0)
    bottom, top = min(0.004, lowest / 1.3), min(max(2.5, highest * 1.3), 1000)
    axes.set(yscale="log", ylim=(bottom, top), title="Mean relative drift")
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    edges = (bottom, *BAND_EDGES, top)
    for severity, colour in zip(Severity, _BANDS, strict=True):
        low, high = edges[severity], edges[severity + 1]
        axes.axhspan(low, high, color=colour, zorder=0, linewidth=0)
        middle, place = (low * high) ** 0.5, axes.get_yaxis_transform()
        axes.text(
            0.99, middle, severity.label, transform=place, ha="right", va="center", color="#666666"
        )


def _plot_levers(
    axes: Axes, steered: dict[str, list[StoredRun]], colours: dict[str, Any]
) -> list[Line2D]:
    for arm, (run, *_) in steered.items():
        for metric, (_, style) in _LEVERS.items():
            series = run.series(metric)
            axes.step(list(series), list(series.values()), style, where="post", color=colours[arm])
    axes.set_title("Controller's settings, first seed")
    return [Line2D([], [], color="#555555", ls=ls, label=label) for label, ls in _LEVERS.values()]
