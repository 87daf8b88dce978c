"""Follow a study's stored rounds, and show how far it is."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from unbitrium_flwr.app.logs import describe_round
from unbitrium_flwr.results.manifest import Manifest

_WATCHED_RUNS = 256  # Runs start in order, so the later ones have nothing to show yet.
_SECONDS_BETWEEN_PLAIN_LINES = 15


class StudyProgress:
    """A bar on a terminal, and an occasional line elsewhere."""

    def __init__(self, manifest: Manifest, out: Path, *, show_rounds: bool, quiet: bool) -> None:
        stores = [(run, run.store(out)) for run in manifest.runs]
        self._open = [(run, store) for run, store in stores if not store.is_finished()]
        self._rows_seen = {
            s.folder: len(s.rounds()) if s.has_results() else 0 for _, s in self._open
        }
        self._runs, self._show_rounds = len(stores), show_rounds
        self._lines = Console(
            quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("rounds"),
            TimeRemainingColumn(),
            console=self._lines,
            auto_refresh=False,
            speed_estimate_period=300,
            disable=not (self._lines.is_terminal or self._lines.is_jupyter),
        )
        self._task = self._bar.add_task(
            "Starting Flower",
            total=sum(run.settings["num-server-rounds"] for run, _ in self._open),
            completed=sum(max(seen - 1, 0) for seen in self._rows_seen.values()),
        )
        self._last_plain_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def all_finished(self) -> bool:
        """Take note of new rounds, and say whether every run has ended."""
        advance = 0
        for run, store in self._open[:_WATCHED_RUNS]:
            finished = store.is_finished()
            rows = store.rounds(start=self._rows_seen[store.folder])
            self._rows_seen[store.folder] += len(rows)
            for row in (row for row in rows if row["round"]):
                advance += 1
                if self._show_rounds:
                    self._lines.print(f"[{run.label}] {describe_round(row)}")
            if finished:
                self._open.remove((run, store))
                outcome = store.outcome()
                advance += run.settings["num-server-rounds"] - outcome["rounds"]
                if outcome["reason"]:
                    self._lines.print(f"[{run.label}] stopped early: {outcome['reason']}")
        if advance:
            self._show(advance)
        return not self._open

    def _show(self, advance: int) -> None:
        done = f"{self._runs - len(self._open)}/{self._runs} runs"
        self._bar.update(self._task, advance=advance, description=done, refresh=True)
        task, now = self._bar.tasks[0], time.monotonic()
        if self._bar.disable and now - self._last_plain_line > _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_plain_line = now
            seconds = task.time_remaining
            left = f", about {timedelta(seconds=seconds)} left" if seconds else ""
            self._lines.print(f"{done}, {task.completed:.0f}/{task.total:.0f} rounds{left}")
