"""Run a study from start to report."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unbitrium_flwr.app.checks import check_run
from unbitrium_flwr.app.folder import prepare_folder
from unbitrium_flwr.results.files import exclusive
from unbitrium_flwr.results.manifest import MANIFEST_FILE, WRITER_LOCK
from unbitrium_flwr.study.config import own_code_afresh, read_study
from unbitrium_flwr.study.launch import Engine, launched
from unbitrium_flwr.study.progress import StudyProgress
from unbitrium_flwr.study.tracking import require_libraries

if TYPE_CHECKING:
    import pandas as pd

_STUDY_LOCK = ".study.lock"


def run_study(
    config: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    data_dir: str | Path | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    superlink: str | None = None,
    federation_config: str | None = None,
    show_rounds: bool = False,
    quiet: bool = False,
) -> pd.DataFrame:
    """Run what `out` does not hold yet, write the report, and return all rounds.

    Parameters
    ----------
    config
        The path of a study's TOML file, or a mapping with the same content.
    out
        The results folder. The same call resumes in it after an interruption.
    data_dir
        A folder that holds the data set, in place of the config's `data-dir`.
    workers
        How many clients train at once; by default, one for each CPU.
    ray_address
        An existing Ray cluster to run on.
    superlink
        The name of a connection in your Flower configuration to run through.
    federation_config
        Passed to `flwr run --federation-config`, over the study's own choices.
    show_rounds
        Print every round's accuracy and drift.
    quiet
        Print nothing.

    Returns
    -------
    pandas.DataFrame
        The content of `rounds.csv`: a row for each round of each run.
    """
    out = Path(out).expanduser().absolute()
    manifest = read_study(config, data_dir, resuming=(out / MANIFEST_FILE).exists())
    require_libraries(manifest.trackers)
    engine = Engine(workers, ray_address, superlink, federation_config)
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out / _STUDY_LOCK, patience=0):
        # A killed study's ServerApp needs a moment to be ended.
        with exclusive(out / WRITER_LOCK, patience=5), own_code_afresh(manifest):
            notes = prepare_folder(manifest, out, check_run)
        progress = StudyProgress(manifest, out, show_rounds=show_rounds, quiet=quiet)
        for note in notes:
            progress.say(note)
        with progress.trackers:
            if not progress.all_finished():
                with progress, launched(out, engine) as processes:
                    import_module("unbitrium_flwr.report.page")  # while Flower starts
                    processes.wait_until(progress.all_finished, pause=0.1)

        from unbitrium_flwr.report.page import write_report

        return write_report(out, quiet=quiet)
