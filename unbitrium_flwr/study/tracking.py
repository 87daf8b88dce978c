"""Pass a study's stored rounds on to its trackers, from outside the training loop."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from unbitrium_flwr._extras import needs_extra
from unbitrium_flwr.results.files import read_json, write_json
from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.trackers import MLflow, TensorBoard, Tracker, WandB

_FOLDER = "trackers"


def require_libraries(trackers: list[str]) -> None:
    """Raise with the line that installs it if a tracker's library is missing."""
    for name in trackers:
        if find_spec(name) is None:
            with needs_extra(f'trackers = ["{name}"]', name):
                raise ModuleNotFoundError(name=name)


class StudyTrackers:
    """Remembers what each tracker has got, so that a resumed study sends each round once."""

    def __init__(self, manifest: Manifest, out: Path, say: Callable[[str], None]) -> None:
        self._title, self._out, self._say = manifest.title, out, say
        self._working = list(manifest.trackers)
        self._record = out / _FOLDER / "sent.json"
        self._sent: dict[str, dict[str, Any]] = {}
        if self._working and self._record.exists():
            self._sent = read_json(self._record)
        self._open: dict[str, Tracker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for tracker in self._open.values():
            with suppress(Exception):  # It failed before, or the study did.
                tracker.close()
        if self._open:
            write_json(self._record, self._sent)

    def catch_up(self, run: PlannedRun, *, done: bool) -> None:
        """Send the run's new rounds. A tracker that fails ends no study."""
        for name in list(self._working):
            try:
                self._catch_up(name, run, done)
            except Exception as error:
                self._working.remove(name)
                self._say(
                    f"The tracker {name} failed, and the study goes on without it: {error}\n"
                    "The same command sends it the missing rounds later."
                )

    def _catch_up(self, name: str, run: PlannedRun, done: bool) -> None:
        key, store = f"{name}/{run.folder_name}", run.store(self._out)
        sent = self._sent.setdefault(key, {"rounds": 0, "id": None})
        rows = store.rounds(start=sent["rounds"]) if store.has_results() else []
        if rows and key not in self._open:
            self._record.parent.mkdir(exist_ok=True)
            self._open[key] = self._start(name, run, sent["id"])
            sent["id"] = self._open[key].run_id
        for row in rows:
            self._open[key](row.pop("round"), row)
            sent["rounds"] += 1
        if done and key in self._open:
            self._open.pop(key).close()
        if rows:
            write_json(self._record, self._sent)

    def _start(self, name: str, run: PlannedRun, run_id: str | None) -> Tracker:
        folder = self._out / _FOLDER
        used = {key: value for key, value in run.settings.items() if key not in run.unused}
        params = {"arm": run.arm, **used}
        if name == "tensorboard":
            return TensorBoard(folder / name / Path(run_id or _readable_name(run)).name)
        if name == "mlflow":
            uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder / 'mlflow.db'}"
            return MLflow(
                self._title, name=run.label, params=params, run_id=run_id, tracking_uri=uri
            )
        return WandB(
            project=os.environ.get("WANDB_PROJECT", "unbitrium-flwr"),
            group=self._title,
            name=run.label,
            config=params,
            id=run_id,
            resume="allow" if run_id else None,
            dir=str(folder),
            # This process only watches: its output and its load are not the run's.
            settings={"silent": True, "console": "off", "x_disable_stats": True},
        )


def _readable_name(run: PlannedRun) -> str:
    """TensorBoard shows a run by its folder's name."""
    label = "".join(c if c.isalnum() or c in " ,=.-" else "_" for c in run.label)
    return f"{label[:60].lstrip('.')} {run.folder_name.rpartition('seed')[2].partition('-')[2]}"
