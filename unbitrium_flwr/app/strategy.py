"""Build a run's strategy from its settings."""

from flwr.serverapp.strategy import FedAvg, FedProx

from unbitrium_flwr.app.job import Job
from unbitrium_flwr.app.settings import RunSettings
from unbitrium_flwr.control import DriftController
from unbitrium_flwr.control.presets import CONTROLLERS
from unbitrium_flwr.strategies import DriftStrategy
from unbitrium_flwr.strategies.fednova import FedNova
from unbitrium_flwr.strategies.flower.sampling import sample_repeatably
from unbitrium_flwr.strategies.scaffold import Scaffold
from unbitrium_flwr.training.imports import import_function


def cohort_size(settings: RunSettings, num_clients: int) -> int:
    """Return the number of clients drawn each round."""
    return max(1, round(settings.fraction_train * num_clients))


def build_inner(settings: RunSettings, num_clients: int) -> FedAvg:
    """Return the strategy that samples and aggregates."""
    size = cohort_size(settings, num_clients)
    kind = {"fedavg": FedAvg, "fedprox": FedProx, "scaffold": Scaffold, "fednova": FedNova}
    options = {"proximal_mu": settings.proximal_mu} if settings.strategy == "fedprox" else {}
    inner = kind[settings.strategy](
        fraction_train=size / num_clients, min_train_nodes=size, **options
    )
    return sample_repeatably(inner, settings.seed, nodes=range(num_clients))


def wrap(inner: FedAvg, job: Job, untrained: list[str]) -> DriftStrategy:
    """Return the strategy that measures, and steers if the settings say so."""
    return DriftStrategy(
        inner,
        controller=_controller(job),
        early_stopping=job.settings.early_stopping,
        min_clients=job.settings.min_clients,
        exclude=untrained,
    )


def _controller(job: Job) -> DriftController | None:
    name = job.settings.controller
    if name == "off":
        return None
    build = CONTROLLERS[name] if name in CONTROLLERS else import_function(name, job.host.code_dir)
    controller = build()
    if not isinstance(controller, DriftController):
        raise ValueError(f"{name} must return a DriftController, not {type(controller).__name__}")
    return controller
