"""Follow a study's stored rounds, and show how far it is."""

import sys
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
from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.results.tuning import choose, count_runs, needed_runs
from unbitrium_flwr.study.tracking import StudyTrackers

_WATCHED_RUNS = 256  # Runs start in order, so the later ones have nothing to show yet.
_SECONDS_BETWEEN_PLAIN_LINES = 15


class StudyProgress:
    """A bar on a terminal, and an occasional line elsewhere."""

    def __init__(self, manifest: Manifest, out: Path, *, show_rounds: bool, quiet: bool) -> None:
        # A failure is worth hearing of even when all else is quiet.
        self.trackers = StudyTrackers(manifest, out, lambda text: print(text, file=sys.stderr))
        self._manifest, self._out, self._show_rounds = manifest, out, show_rounds
        self._runs, rounds = count_runs(manifest)
        self._open: list[PlannedRun] = []
        self._rounds_seen: dict[str, int] = {}
        self._ended = 0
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
        self._stored_before = {run.folder_name: self._stored_rounds(run) for run in manifest.runs}
        self._task = self._bar.add_task("Starting Flower", total=rounds)
        self._last_plain_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        """Print a line above the bar."""
        self._lines.print(text)

    def all_finished(self) -> bool:
        """Take note of new rounds, and say whether every run has ended."""
        watched = self._open[:_WATCHED_RUNS]
        if advance := sum(map(self._follow, watched)):
            self._show(advance)
        if not self._open:
            self._open_due_runs()
        return not self._open

    def _stored_rounds(self, run: PlannedRun) -> int | None:
        """Return None for a run that is done already."""
        store = run.store(self._out)
        if run.is_done(self._out):
            return None
        return store.rounds()[-1]["round"] if store.has_results() else 0

    def _open_due_runs(self) -> None:
        """Under tuning, more runs become due when the winners are known."""
        stored_rounds = 0
        for run in needed_runs(self._manifest, choose(self._manifest, self._out)):
            if (name := run.folder_name) not in self._rounds_seen:
                before = self._stored_before[name]
                self._rounds_seen[name] = (run.rounds or 0) if before is None else before
                stored_rounds += self._rounds_seen[name]
                if before is None:
                    self._ended += 1
                    self.trackers.catch_up(run, done=True)
                else:
                    self._open.append(run)
        # Not `advance`: rounds from earlier launches say nothing about the speed.
        self._bar.tasks[0].completed += stored_rounds

    def _follow(self, run: PlannedRun) -> int:
        """Return by how many rounds the run has advanced."""
        store, seen = run.store(self._out), self._rounds_seen[run.folder_name]
        done, reached = run.is_done(self._out), seen
        for row in store.rounds(start=seen + 1):
            reached = row["round"]
            if self._show_rounds:
                self.say(f"[{run.label}] {describe_round(row)}")
        if done or reached > seen:
            self.trackers.catch_up(run, done=done)
        if done:
            self._open.remove(run)
            self._ended += 1
            reached = run.rounds or 0
            if reason := store.outcome()["reason"]:
                self.say(f"[{run.label}] stopped early: {reason}")
        self._rounds_seen[run.folder_name] = reached
        return reached - seen

    def _show(self, advance: int) -> None:
        done = f"{self._ended}/{self._runs} runs"
        self._bar.update(self._task, advance=advance, description=done, refresh=True)
        task, now = self._bar.tasks[0], time.monotonic()
        if self._bar.disable and now - self._last_plain_line > _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_plain_line = now
            seconds = task.time_remaining
            left = f", about {timedelta(seconds=seconds)} left" if seconds else ""
            self._lines.print(f"{done}, {task.completed:.0f}/{task.total:.0f} rounds{left}")
