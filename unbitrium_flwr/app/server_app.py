"""The ServerApp: the one run that the run config describes, or the runs of a stored study."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from unbitrium_flwr._extras import needs_simulation_extra

with needs_simulation_extra("The app"):
    from unbitrium_flwr.app.checks import check_options
    from unbitrium_flwr.app.folder import prepare_folder
    from unbitrium_flwr.app.logs import FAILURE_MARK, describe_round, logger, tidy_log
    from unbitrium_flwr.app.runs.schedule import Schedule
    from unbitrium_flwr.app.settings import DEFAULT_CLIENTS, Host, RunSettings
    from unbitrium_flwr.app.transport.dispatcher import Dispatcher
    from unbitrium_flwr.results.files import exclusive
    from unbitrium_flwr.results.manifest import MANIFEST_FILE, WRITER_LOCK, Manifest, PlannedRun

_FEWEST_NODES_AS_CLIENTS = 4

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train, and store every round."""
    config = dict(context.run_config)
    if "study" in config:
        _run_study(grid, Path(str(config["study"])))
    else:
        out = str(config.pop("out", "")) or f"results/run-{context.run_id}"
        _run_one(grid, config, Path(out).expanduser().absolute())


def _run_study(grid: Grid, out: Path) -> None:
    try:
        if not (out / MANIFEST_FILE).exists():
            raise FileNotFoundError(
                f"the SuperLink's machine cannot see {out}; use a shared folder"
            )
        with exclusive(out / WRITER_LOCK, patience=5), tidy_log(name_runs=True):
            schedule = Schedule(Manifest.read(out), out)
            with Dispatcher(grid) as dispatcher:
                schedule.execute(dispatcher, dispatcher.measure(), on_round=lambda row: None)
    except Exception as error:
        plain = isinstance(error, OSError | RuntimeError | ValueError)
        logger.error("%s%s", FAILURE_MARK, json.dumps(str(error) if plain else repr(error)))
        raise


def _run_one(grid: Grid, config: Mapping[str, Any], out: Path) -> None:
    host_keys = Host.key_names()
    host = Host.parse({key: value for key, value in config.items() if key in host_keys})
    settings = RunSettings.parse({k: value for k, value in config.items() if k not in host_keys})
    settings.refuse_idle_keys()
    check_options(settings, host)
    settings = settings.with_mixture_read(Path.cwd())
    out.mkdir(parents=True, exist_ok=True)
    with (
        exclusive(out / WRITER_LOCK, patience=0),
        tidy_log(name_runs=False),
        Dispatcher(grid) as dispatcher,
    ):
        capacity = dispatcher.measure()
        enough_nodes = capacity.nodes >= _FEWEST_NODES_AS_CLIENTS
        settings = settings.with_clients(capacity.nodes if enough_nodes else DEFAULT_CLIENTS)
        run = PlannedRun(arm=settings.strategy, settings=settings.model_dump())
        title = f"{settings.strategy} on {settings.dataset}"
        manifest = Manifest(title=title, baseline=run.arm, host=host.model_dump(), runs=[run])
        for note in prepare_folder(manifest, out):
            logger.warning("%s", note)
        schedule = Schedule(manifest, out)
        clients = settings.num_clients or "the data's own"
        logger.info("%s: %s clients on %d SuperNodes", title, clients, capacity.nodes)
        schedule.execute(dispatcher, capacity, lambda row: logger.info("%s", describe_round(row)))
    logger.info("Results are in %s", out)
