"""Write a results folder's report: the page, the tables and the figures."""

import base64
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from rich.console import Console

from unbitrium_flwr.metrics import Severity
from unbitrium_flwr.partitioning.plot import plot_clusters
from unbitrium_flwr.report import figures, tables
from unbitrium_flwr.report.finding import state_finding
from unbitrium_flwr.report.runs import StoredRun, load_runs, rounds_table
from unbitrium_flwr.report.statistics import ArmSummary, summarize
from unbitrium_flwr.results.files import replace_file
from unbitrium_flwr.results.manifest import Manifest

_MOST_FIGURES_OF_A_KIND = 48


@dataclass(frozen=True)
class _Picture:
    title: str
    source: str


def write_report(out: str | Path, *, quiet: bool = False) -> pd.DataFrame:
    """Rebuild `report.html`, the CSV files, `summary.tex` and `figures/`, and return the rounds."""
    folder = Path(out).expanduser()
    manifest = Manifest.read(folder)
    runs = load_runs(manifest, folder)
    rounds, summaries = rounds_table(runs), summarize(manifest, runs)
    rows, finding = (
        tables.readable_rows(summaries),
        state_finding(manifest.baseline, summaries, runs),
    )

    texts = {"rounds.csv": tables.csv_text(rounds)}
    if summaries:
        texts["summary.csv"] = tables.csv_text(pd.DataFrame([s.row() for s in summaries]))
        texts["summary.tex"] = tables.latex_table(rows, manifest.baseline)
    with matplotlib.rc_context(figures.STYLE):
        pictures = _draw(
            folder / "figures", manifest, [run for run in runs if run.rounds], summaries
        )
    template = files("unbitrium_flwr.report").joinpath("report.html.jinja").read_text("utf-8")
    texts["report.html"] = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        manifest=manifest,
        finding=finding,
        rows=rows,
        caption=tables.caption(manifest.baseline),
        severities=list(Severity),
        stops=[run for run in runs if run.outcome.get("reason")],
        settings=_settings_overview(manifest),
        **pictures,
    )
    for name, text in texts.items():
        replace_file(folder / name, text.encode())

    console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)
    if rows:
        console.print("", tables.terminal_table(rows), "")
    console.print(" ".join(finding))
    console.print(f"Report: {folder / 'report.html'}", soft_wrap=True)
    return rounds


def _draw(
    folder: Path, manifest: Manifest, runs: list[StoredRun], summaries: list[ArmSummary]
) -> dict[str, Any]:
    folder.mkdir(exist_ok=True)

    def picture(name: str, title: str, figure: Figure) -> _Picture:
        svg = figures.render(figure, "svg")
        (folder / f"{name}.svg").write_bytes(svg)
        (folder / f"{name}.pdf").write_bytes(figures.render(figure, "pdf"))
        return _Picture(title, "data:image/svg+xml;base64," + base64.b64encode(svg).decode())

    colours = figures.arm_colours([run.arm for run in manifest.runs], manifest.baseline)
    cells: dict[str, list[StoredRun]] = {}
    partitions: dict[str, StoredRun] = {}
    for run in runs:
        cells.setdefault(run.cell_label, []).append(run)
        if run.plan.seed == runs[0].plan.seed:
            partitions.setdefault(run.store.inputs()["fingerprints"]["partition"], run)

    drawn: dict[str, Any] = {"curves": [], "clusters": [], "cell_count": len(cells)}
    if any(summary.difference for summary in summaries):
        figure = figures.differences(summaries, manifest.baseline, colours)
        drawn["differences"] = picture("differences", "Paired differences", figure)
    for number, (label, own) in enumerate(list(cells.items())[:_MOST_FIGURES_OF_A_KIND], 1):
        drawn["curves"].append(picture(f"rounds-{number}", label, figures.curves(own, colours)))
    for number, run in enumerate(list(partitions.values())[:_MOST_FIGURES_OF_A_KIND], 1):
        clients, inputs = run.store.clients(), run.store.inputs()
        counts = clients["label-counts"]
        figure = plot_clusters(counts, clients.get("components"), inputs["class-names"])
        title = (
            f"{run.plan.label if len(partitions) > 1 else f'Seed {run.plan.seed}'}: "
            f"{len(counts):,} clients hold {counts.sum():,} examples "
            f"from a training split of {inputs['training-rows']:,}."
        )
        drawn["clusters"].append(picture(f"clients-{number}", title, figure))
    return drawn


def _settings_overview(manifest: Manifest) -> dict[str, str]:
    """Return each setting's values over all runs."""
    values: dict[str, dict[str, None]] = {}
    for run in manifest.runs:
        for key, value in run.settings.items():
            values.setdefault(key, {})[str(value)] = None
    return {key: ", ".join(seen) for key, seen in values.items()}
