"""Draw the figures. Each is one panel, so that it fits a phone and a column of a paper."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from unbitrium_flwr.metrics import Severity
from unbitrium_flwr.report.runs import StoredArm, StoredRun
from unbitrium_flwr.report.statistics import CONFIDENCE
from unbitrium_flwr.report.summary import ArmSummary
from unbitrium_flwr.report.wording import in_words, is_share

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
Colours = dict[str, Any]
_COLOURS = ("#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_KEY_COLOUR = "#555555"
_BANDS = ("#f2f8f2", "#e4f1e4", "#fdf6dd", "#fde6d0", "#fad7d7")
_STRONG_BANDS = ("#1a9850", "#a6d96a", "#fee08b", "#f46d43", "#a50026")
_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_DRIFTS = {
    "relative-drift-mean": "Mean relative drift",
    "normalized-drift-mean": "Mean drift, against the first round's",
    "drift-mean": "Mean drift",
}
_EVENTS = {
    "control-discarded": ("x", "discarded round"),
    "control-rolled-back": ("<", "rollback"),
    "dry-run-discarded": ("+", "would be discarded"),
    "drift-withheld": ("v", "model withheld"),
    "drift-stopped": ("s", "early stop"),
}
_NOT_LEVERS = ("confirmed", "discarded", "rolled-back", "ignored", "agreement")
_DECIDERS = {"control-": "Controller's settings", "dry-run-": "What the controller would set"}
_REPLIES = {"drift-clients": "used", "drift-rejected": "rejected", "drift-failed": "failed"}
_PLAIN_NUMBERS = "{x:g}"
_WIDTH = 4.6
_LEGEND_CHARACTERS = 62


def arm_colours(arms: Sequence[str], baseline: str) -> Colours:
    """Give the baseline black, and the other arms colours that colour-blind readers can tell."""
    ordered = sorted(dict.fromkeys(arms), key=lambda arm: arm != baseline)
    palette = [*_COLOURS, *colormaps["tab20b"](range(0, 20, 2)), *colormaps["tab20"](range(20))]
    return dict(zip(ordered, itertools.cycle(palette)))


def render(figure: Figure, kind: str) -> bytes:
    """Return the figure as "svg" or "pdf", with no date in it."""
    content = BytesIO()
    metadata = {"Date" if kind == "svg" else "CreationDate": None}
    figure.savefig(content, format=kind, metadata=metadata)
    figure.set_layout_engine("none")  # The next format reuses the layout.
    return content.getvalue()


def differences(summaries: Sequence[ArmSummary], baseline: str, colours: Colours) -> Figure:
    """Plot each arm's paired difference from the baseline, with its interval."""
    compared = [(s, s.difference) for s in summaries if s.difference is not None]
    name = compared[0][0].score.name
    scale, unit = (100, "points, ") if is_share(name) else (1, "")
    labels = [textwrap.fill(s.arm.label, 30, max_lines=3) for s, _ in compared]
    lines = max(label.count("\n") for label in labels) + 1
    height = 0.9 + (0.12 + 0.15 * lines) * len(compared)
    figure = Figure(figsize=(1.3 * _WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="#888888", linewidth=1)
    for place, (summary, difference) in enumerate(compared):
        colour = colours[summary.arm.name]
        axes.plot(difference.mean * scale, place, "o", color=colour)
        if difference.low is not None and difference.high is not None:
            axes.plot([difference.low * scale, difference.high * scale], [place] * 2, color=colour)
    axes.set_yticks(range(len(compared)), labels)
    axes.set_ylim(len(compared) - 0.5, -0.5)
    label = textwrap.shorten(f"Final {in_words(name)} minus that of {baseline}", 56)
    axes.set_xlabel(f"{label}\n({unit}{CONFIDENCE:.0%} intervals)")
    return figure


def score(arms: Sequence[StoredArm], colours: Colours, name: str, title: str) -> Figure:
    """Plot a study's score by round."""
    figure, axes = _panel(arms, colours, title)
    _plot_over_seeds(axes, arms, colours, lambda run: _to_planned_end(run, name))
    if is_share(name):
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    elif not arms[0].runs[0].score.higher_is_better:  # A run that diverged would flatten the rest.
        start = max(run.rounds[0].get(name, 0) for arm in arms for run in arm.runs if run.rounds)
        if 0 <= axes.dataLim.y0 < 2 * start < axes.dataLim.y1:
            axes.set_ylim(0, 2 * start)
    return figure


def metric(arms: Sequence[StoredArm], colours: Colours, key: str) -> Figure:
    """Plot any metric by round."""
    having = [arm for arm in arms if any(run.series(key) for run in arm.runs)]
    figure, axes = _panel(having, colours, key if len(key) < 50 else key[:49] + "…")
    _plot_over_seeds(axes, having, colours, lambda run: run.series(key))
    if 0 < 1000 * axes.dataLim.y0 < axes.dataLim.y1:  # One round that blew up would hide the rest.
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    return figure


def drift(
    arms: Sequence[StoredArm], colours: Colours, edges: Sequence[float] | None
) -> Figure | None:
    """Plot mean drift over the severity bands, with discarded rounds and stops."""
    runs = [(arm, run) for arm in arms for run in arm.runs]
    key = next((key for key in _DRIFTS if any(run.series(key) for _, run in runs)), None)
    if key is None:
        return None
    events = {
        event: points
        for event in _EVENTS
        if (
            points := [
                (row["round"], row.get(key, np.inf), colours[arm.name])
                for arm, run in runs
                for row in run.rounds
                if row.get(event)
            ]
        )
    }
    keys = [_key(_EVENTS[event][1], marker=_EVENTS[event][0], ls="") for event in events]
    figure, axes = _panel(arms, colours, _DRIFTS[key], keys)
    _plot_over_seeds(axes, arms, colours, lambda run: run.series(key))
    if key == "relative-drift-mean" and edges:
        sound = [run for _, run in runs if run.outcome.get("status") != "stopped"]
        _draw_bands(axes, edges, [d for run in sound for d in run.series(key).values() if d])
    limits = axes.set_ylim(axes.get_ylim())
    for event, points in events.items():  # Those off the scale, or without a drift, on its edge.
        rounds, drifts, point_colours = zip(*points, strict=True)
        style: dict[str, Any] = {"marker": _EVENTS[event][0], "s": 24, "zorder": 3}
        axes.scatter(rounds, np.clip(drifts, *limits), color=point_colours, clip_on=False, **style)
    return figure


def decisions(arms: Sequence[StoredArm], colours: Colours, *, dry: bool = False) -> Figure | None:
    """Plot what the controllers set, or would in a dry run, on each arm's first seed."""
    prefix = "dry-run-" if dry else "control-"
    keys = dict.fromkeys(key for arm in arms for row in arm.runs[0].rounds for key in row)
    levers = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    labels = {prefix + lever: in_words(lever) for lever in levers if lever not in _NOT_LEVERS}
    title = _DECIDERS[prefix] + ", first seed" * any(len(arm.runs) > 1 for arm in arms)
    return _steps(arms, colours, title, labels)


def replies(arms: Sequence[StoredArm], colours: Colours) -> Figure | None:
    """Plot how many replies were used, were rejected and failed."""
    if figure := _steps(arms, colours, "Replies", _REPLIES):
        figure.axes[0].yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    return figure


def layers(arms: Sequence[StoredArm], colours: Colours) -> Figure | None:
    """Plot the mean drift of the layers in which it is highest."""
    totals: Counter[str] = Counter()
    for row in (row for arm in arms for row in arm.runs[0].rounds):
        totals.update({key: value for key, value in row.items() if "drift-layer/" in key})
    labels = {key: key.partition("/")[2] for key, _ in totals.most_common(len(_DASHES))}
    return _steps(arms, colours, "Mean drift of the layers that drift most", labels)


def bands(arm: StoredArm) -> Figure | None:
    """Plot how many clients were in each band, which secure aggregation tells."""
    counts = [arm.runs[0].series(f"drift-band/{severity.label.lower()}") for severity in Severity]
    if not (rounds := list(counts[0])):
        return None
    keys = [_key(s.label, color=_STRONG_BANDS[s], linewidth=7) for s in Severity]
    title = textwrap.shorten(f"Clients by severity, {arm.name}", 50, placeholder="…")
    figure, axes = _panel([arm], {}, title, keys)
    sides = [side for number in rounds for side in (number - 0.5, number + 0.5)]
    heights = np.repeat([[band.get(number, 0) for number in rounds] for band in counts], 2, axis=1)
    axes.stackplot(sides, heights, colors=_STRONG_BANDS)
    axes.set_xlim(sides[0], sides[-1])
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    return figure


def _steps(
    arms: Sequence[StoredArm], colours: Colours, title: str, labels: dict[str, str]
) -> Figure | None:
    if not (having := [arm for arm in arms if any(map(arm.runs[0].series, labels))]):
        return None
    dashes = dict(zip(labels, itertools.cycle(_DASHES)))
    keys = [_key(label, ls=dashes[key]) for key, label in labels.items()]
    figure, axes = _panel(having, colours, title, keys)
    for arm, key in itertools.product(having, labels):
        series = arm.runs[0].series(key)
        style = {"ls": dashes[key], "color": colours[arm.name], "marker": "o" * (len(series) == 1)}
        axes.step(list(series), list(series.values()), where="mid", **style)
    return figure


def _key(label: str, **style: Any) -> Line2D:
    return Line2D([], [], label=label, **{"color": _KEY_COLOUR, **style})


def _panel(
    arms: Sequence[StoredArm], colours: Colours, title: str, keys: Sequence[Line2D] = ()
) -> tuple[Figure, Axes]:
    """Return empty axes over the rounds, above a legend. Fixed margins draw twice as fast."""
    handles = [_key(a.name, color=colours[a.name], ls=_dash(a)) for a in arms if a.name in colours]
    handles += keys
    labels = [textwrap.fill(str(handle.get_label()), 55, max_lines=2) for handle in handles]
    columns = max(1, min(3, _LEGEND_CHARACTERS // (max(map(len, labels)) + 5)))
    legend_inches = 0.19 * -(-sum(label.count("\n") + 1 for label in labels) // columns)
    height = 2.9 + legend_inches
    figure = Figure(figsize=(_WIDTH, height))
    margins = {"top": 1 - 0.3 / height, "bottom": (0.6 + legend_inches) / height}
    axes = figure.subplots(gridspec_kw={"left": 0.15, "right": 0.97, **margins})
    runs = [run for arm in arms for run in arm.runs if run.rounds]
    last_round = max(1, *(_last_drawn_round(run) for run in runs))
    axes.set(title=title, xlabel="Round", xlim=(0, last_round * 1.02))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)  # An offset would push the title out.
    figure.legend(handles, labels, loc="lower center", ncols=columns, frameon=False)
    return figure, axes


def _last_drawn_round(run: StoredRun) -> int:
    return (run.ended and run.plan.rounds) or run.rounds[-1]["round"]


def _dash(arm: StoredArm) -> Any:
    return "--" if arm.plan.is_reference else "-"


def _to_planned_end(run: StoredRun, name: str) -> dict[int, float]:
    """A stopped run keeps its last score, or the mean would jump when it drops out."""
    scores, end = run.series(name), run.plan.rounds or 0
    if run.outcome.get("status") == "stopped" and (last := run.outcome["rounds"]) in scores:
        later = [r for r in range(last, end) if r % run.plan.settings["eval-every"] == 0]
        scores |= dict.fromkeys([*later, end], scores[last])
    return scores


def _plot_over_seeds(
    axes: Axes,
    arms: Sequence[StoredArm],
    colours: Colours,
    series_of: Callable[[StoredRun], dict[int, float]],
) -> None:
    for arm in arms:
        seeds, colour = list(map(series_of, arm.runs)), colours[arm.name]
        if not (rounds := sorted({number for series in seeds for number in series})):
            continue
        values = np.array([[series.get(number, np.nan) for number in rounds] for series in seeds])
        style = {"ls": _dash(arm), "marker": "o" * (len(rounds) == 1)}
        axes.plot(rounds, np.nanmean(values, 0), color=colour, linewidth=1.4, **style)
        if len(seeds) > 1:
            low, high = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(rounds, low, high, color=colour, alpha=0.12, linewidth=0)


def _draw_bands(axes: Axes, inner_edges: Sequence[float], sound_drifts: list[float]) -> None:
    """A stopped run may leave the picture, or it would flatten the others."""
    bottom = min(0.4 * inner_edges[0], min(sound_drifts, default=1) / 1.3)
    top = min(max(2.5 * inner_edges[-1], axes.dataLim.y1 * 1.3), 100 * inner_edges[-1])
    axes.set_ylim(bottom, top)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    edges = (bottom, *inner_edges, top)
    for severity, colour in zip(Severity, _BANDS, strict=True):
        low, high = edges[severity], edges[severity + 1]
        axes.axhspan(low, high, color=colour, zorder=0, linewidth=0)
        if np.log(high / low) < 0.04 * np.log(top / bottom):
            continue  # No room for its name.
        middle, place = (low * high) ** 0.5, axes.get_yaxis_transform()
        axes.text(
            0.99, middle, severity.label, transform=place, ha="right", va="center", color="#666666"
        )
