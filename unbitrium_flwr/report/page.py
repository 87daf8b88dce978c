"""Write a report: the page, the tables and the figures."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from rich.console import Console

from unbitrium_flwr.metrics import Severity
from unbitrium_flwr.report import deployment
from unbitrium_flwr.report.figures.gallery import MOST_OF_A_KIND, Gallery
from unbitrium_flwr.report.figures.panels import STYLE
from unbitrium_flwr.report.finding import state_finding
from unbitrium_flwr.report.runs import Results, read_results
from unbitrium_flwr.report.summary import ArmSummary, summarize
from unbitrium_flwr.report.tables import export
from unbitrium_flwr.report.tables import study as tables
from unbitrium_flwr.report.tables.rows import NAMING_COLUMNS
from unbitrium_flwr.results.files import replace_file
from unbitrium_flwr.results.manifest import MANIFEST_FILE

PAGE = "report.html"
_COMPARISON_FOLDER = "comparison"
_OUR_MARK = b'<meta name="generator" content="unbitrium-flwr">'


def write_report(
    out: str | Path,
    *others: str | Path,
    into: str | Path | None = None,
    last_rounds: int | None = None,
    quiet: bool = False,
) -> pd.DataFrame:
    """Write `report.html`, the CSV files, `summary.tex` and `figures/`, and return the rounds.

    Parameters
    ----------
    out, *others
        Results folders, finished or not. Several are compared, with the first one's baseline.
    into
        Where to write: by default the one folder, or `comparison` for several.
    last_rounds
        Over how many last rounds to average the test scores, in place of the config's number.
    quiet
        Print nothing.
    """
    folders = [Path(folder).expanduser() for folder in (out, *others)]
    results = read_results(folders)
    if last_rounds is not None:
        results = _scored_over(last_rounds, results)
    target = _target_folder(folders, into)

    summaries, rounds = summarize(results), results.rounds_table()
    finding, lines = state_finding(results, summaries), tables.summary_lines(results, summaries)
    if results.is_study:
        rows = tables.main_rows(summaries, lines)
        caption = tables.caption(results, summaries) if summaries else ""
    else:
        rows, caption = deployment.latest_rows(results), deployment.CAPTION
    tuning = tables.tuning_lines(results)
    shown = {"finding": finding, "rows": rows, "caption": caption}
    texts = {
        "rounds.csv": export.csv_text(rounds),
        "summary.csv": lines and export.csv_text(pd.DataFrame(lines)),
        "summary.tex": lines and export.latex_table(rows, caption),
        "tuning.csv": tuning and export.csv_text(pd.DataFrame(tuning)),
        PAGE: _page(results, summaries, lines, target, shown),
    }
    for name, text in texts.items():
        if text:
            replace_file(target / name, text.encode())
        else:
            (target / name).unlink(missing_ok=True)  # An earlier report's would be out of date.

    console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)
    if rows:
        console.print("", export.terminal_table(rows, console.width), caption, "", sep="\n")
    console.print(*finding, sep="\n")
    console.print(f"Report: {target / PAGE}", soft_wrap=True)
    return rounds


def _scored_over(last_rounds: int, results: Results) -> Results:
    if not results.is_study:
        raise ValueError(
            "last-rounds is for studies; a deployment's report shows the latest values"
        )
    most = min(run.plan.rounds or 1 for run in results.runs)
    if not 1 <= last_rounds <= most:
        raise ValueError(
            f"last-rounds must be from 1 to the runs' {most} rounds, not {last_rounds}"
        )
    return replace(results, manifest=replace(results.manifest, last_rounds=last_rounds))


def _target_folder(folders: list[Path], into: str | Path | None) -> Path:
    """Return where to write: the results' own folder, an empty one or an earlier report's."""
    target = Path(into or (_COMPARISON_FOLDER if folders[1:] else folders[0])).expanduser()
    if target.resolve() != folders[0].resolve() or folders[1:]:
        page = target / PAGE
        ours = page.is_file() and _OUR_MARK in page.read_bytes()
        if (target / MANIFEST_FILE).exists() or (any(target.glob("[!.]*")) and not ours):
            raise ValueError(f"{target} holds other files; choose a new folder for the report")
        target.mkdir(parents=True, exist_ok=True)
    return target


def _page(
    results: Results,
    summaries: list[ArmSummary],
    lines: list[dict[str, Any]],
    folder: Path,
    shown: dict[str, Any],
) -> str:
    with matplotlib.rc_context(STYLE):
        gallery = Gallery(folder / "figures", results)
        pictures = {
            "differences": gallery.differences(summaries),
            "curves": gallery.curves(),
            "partitions": gallery.partitions(),
        }
    by_client, further = tables.score_rows(summaries, lines)
    edges = results.band_edges
    template = files("unbitrium_flwr.report").joinpath("report.html.jinja").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        manifest=results.manifest,
        is_study=results.is_study,
        has_headline=results.is_study or len(results.runs) == 1,
        by_client=by_client,
        further=further,
        tuning=tables.tuning_rows(results),
        undrawn_cells=max(len(results.by_cell()) - MOST_OF_A_KIND, 0),
        stops=[r for arm in results.arms for r in arm.runs if r.outcome.get("reason")],
        naming_columns=NAMING_COLUMNS,
        severities=list(zip(Severity, (0, *edges), strict=True)) if edges else [],
        settings=tables.used_settings(results),
        **shown,
        **pictures,
    )
