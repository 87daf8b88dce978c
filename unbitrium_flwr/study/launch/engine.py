"""Where a study runs: on a private Ray, on the user's cluster, or through their SuperLink."""

import json
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

from unbitrium_flwr.study.launch.federation import read_federation_config
from unbitrium_flwr.study.launch.processes import Processes, python_module
from unbitrium_flwr.study.launch.superlink import submitted

LOG_FILE = "flower.log"


@dataclass(frozen=True)
class Engine:
    """Where a study runs. None of it changes the results."""

    workers: int | None = None
    ray_address: str | None = None
    superlink: str | None = None
    federation_config: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise ValueError(f"workers must be 1 or more, got {self.workers}")
        if sum(v is not None for v in (self.workers, self.ray_address, self.superlink)) > 1:
            raise ValueError("workers, a Ray address and a SuperLink exclude each other")
        read_federation_config(self.federation_config)


def _check_that_ray_listens(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port is None:
            raise ValueError("write HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise RuntimeError(f"no Ray cluster answers at {address}: {error}") from error


@contextmanager
def launched(out: Path, engine: Engine) -> Iterator[Processes]:
    """Start the runs of the manifest in `out`. Leaving the block ends them."""
    if engine.ray_address is not None:
        _check_that_ray_listens(engine.ray_address)
    with Processes(out / LOG_FILE) as processes:
        if engine.superlink is not None:
            with submitted(processes, out, engine.superlink, engine.federation_config):
                yield processes
            return
        environment = {
            "FLWR_HOME": str(processes.scratch),
            # Under `uv run`, Ray would start its workers through uv, which may go online.
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        if engine.ray_address is None:
            environment |= {
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback only.
                "RAY_TMPDIR": str(processes.scratch),
                # Only Ray's dashboard would read these.
                "RAY_enable_metrics_collection": "false",
                "RAY_task_events_report_interval_ms": "0",
                # Other users can reach loopback, but cannot read this environment.
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
            }
        module = "unbitrium_flwr.study.launch.simulation"
        processes.start(python_module(module, out, json.dumps(asdict(engine))), environment)
        yield processes
