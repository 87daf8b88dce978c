"""Find mistakes in a run's settings and in the user's code, before any process starts."""

from functools import cache

from unbitrium_flwr.algorithms import TITLES
from unbitrium_flwr.algorithms.parts import Algorithm
from unbitrium_flwr.app.inputs import InputLoader
from unbitrium_flwr.app.job import Job
from unbitrium_flwr.app.logs import logger
from unbitrium_flwr.app.runs.federation import Federation
from unbitrium_flwr.app.settings import Host, RunSettings, suggestion
from unbitrium_flwr.training.data.cache import open_shared
from unbitrium_flwr.training.user_errors import showing_users_line


def option_names(settings: RunSettings, code_dir: str) -> set[str] | None:
    """Return the options that the run's algorithm takes, or None if it takes any."""
    with showing_users_line():
        names = Algorithm.named(settings.strategy, settings.client, code_dir).option_names()
    return names - {"proximal-mu"} if names and settings.strategy in TITLES else names


def check_options(settings: RunSettings, host: Host) -> None:
    """Raise a ValueError if the algorithm cannot be built with its options. It reads no data."""
    names = option_names(settings, host.code_dir)
    with showing_users_line():
        algorithm = Algorithm.named(settings.strategy, settings.client, host.code_dir)
        algorithm.build_server(settings.algorithm_options)
        for key in settings.options:
            if names is not None and key.replace("_", "-") not in names:
                takes = ", ".join(sorted(names)) or "none"
                raise ValueError(
                    f"options: unknown {key!r}; {settings.strategy} takes {takes}."
                    + suggestion(key, names)
                )
        algorithm.build_rules(settings.algorithm_options)
    if algorithm.app is not None and (settings.augment or settings.optimizer != "sgd"):
        key = "augment" if settings.augment else "optimizer"
        raise ValueError(f"{key} has no effect on {settings.client}, which has its own loop")
    if settings.precision == "bfloat16" and host.device in ("auto", "cpu"):
        _warn_of_slow_bfloat16(host.device)


@cache
def _warn_of_slow_bfloat16(device: str) -> None:
    import torch

    native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    if not native and (device == "cpu" or not torch.cuda.is_available()):
        logger.warning("This processor lacks bfloat16, so float32 would train several times faster")


def check_run(settings: RunSettings, host: Host, loader: InputLoader | None = None) -> None:
    """Raise a ValueError if the run could not take a step, or could not be scored."""
    check_options(settings, host)
    inputs = (loader or InputLoader(host)).load(settings)
    Federation.of(inputs.clients, settings)
    job = Job(settings=settings, host=host, data_fingerprint=inputs.fingerprints["data"])
    if not _is_known_to_work(job):
        from unbitrium_flwr.app.checks.trial import take_one_step

        with showing_users_line():
            take_one_step(job, inputs.clients)


def _is_known_to_work(job: Job) -> bool:
    """Spare the second that torch takes to load, where all parts are built in and fit."""
    shape = open_shared(job.data_fingerprint).input_shape
    is_image = not isinstance(shape, dict) and len(shape) == 3 and min(shape[1:]) >= 4
    own_code = job.settings.import_paths().keys() - {"dataset"}
    return is_image and not own_code and "moon" not in (job.settings.strategy, job.settings.client)
