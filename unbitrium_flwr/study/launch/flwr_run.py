"""Hand a study to `flwr run`, on a private SuperLink or on the user's own."""

import json
import os
import shutil
import site
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomli_w

import unbitrium_flwr
from unbitrium_flwr.app.client_app import USER_HOME_VARIABLE
from unbitrium_flwr.study.launch.processes import Processes, python_module

LOG_FILE = "flower.log"
_FEWEST_NODES = 32  # Flower hands each SuperNode one message per poll.
_WORKERS_PER_GPU = 4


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


@contextmanager
def launched(out: Path, engine: Engine) -> Iterator[Processes]:
    """Start the runs of the manifest in `out`. Leaving the block ends them."""
    with Processes(out / LOG_FILE) as processes:
        flwr_home: dict[str, str] = {}
        federation: dict[str, float] = {"client-resources-num-cpus": 1}
        workers = engine.workers or os.cpu_count() or 1
        if engine.superlink is None:
            flwr_home, gpus = _start_private_servers(processes, engine)
            if gpus:
                federation["client-resources-num-gpus"] = 1 / _WORKERS_PER_GPU
        federation["num-supernodes"] = max(_FEWEST_NODES, 2 * workers)

        app = _write_app(processes.scratch / "study", out)
        overrides = [" ".join(f"{k}={v}" for k, v in federation.items()), engine.federation_config]
        command = ["flwr", "run", str(app), engine.superlink or "study", "--stream"]
        command += [word for text in overrides if text for word in ("--federation-config", text)]
        processes.start(command, flwr_home)
        try:
            yield processes
        except KeyboardInterrupt:
            if engine.superlink and processes.run_id:
                stop = ["flwr", "stop", processes.run_id, engine.superlink]
                subprocess.run(stop, env=processes.environment, capture_output=True, timeout=60)
            raise


def _start_private_servers(processes: Processes, engine: Engine) -> tuple[dict[str, str], float]:
    """Start a SuperLink, and Ray unless there is one. Return the way in, and the GPU count."""
    scratch = processes.scratch
    port, ray_port = _free_ports()
    resources_file = scratch / "ray-resources.json"
    ray = {"RAY_ADDRESS": engine.ray_address or f"127.0.0.1:{ray_port}"}
    if engine.ray_address is None:
        ray |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(scratch)}
        head = python_module(
            "unbitrium_flwr.study.launch.ray_head", resources_file, engine.workers or 0
        )
        processes.start(head, ray | _quiet_home(scratch) | {"RAY_GCS_SERVER_PORT": str(ray_port)})

    flwr_home = {"FLWR_HOME": str(scratch / "flwr")}
    connection = {"address": f"127.0.0.1:{port}", "insecure": True}
    (scratch / "flwr").mkdir()
    (scratch / "flwr" / "config.toml").write_text(
        tomli_w.dumps({"superlink": {"default": "study", "study": connection}})
    )
    options = ["--insecure", "--simulation", "--disable-runtime-dependency-installation"]
    processes.start(
        ["flower-superlink", *options, "--host", "127.0.0.1", "--port", str(port)],
        flwr_home | ray | {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3"},
    )
    processes.wait_until(lambda: _is_listening(port), pause=0.02)
    if engine.ray_address is not None:
        return flwr_home, 0
    processes.wait_until(resources_file.exists, pause=0.02)
    return flwr_home, json.loads(resources_file.read_text()).get("GPU", 0)


def _quiet_home(scratch: Path) -> dict[str, str]:
    """Ray asks cloud metadata addresses who it is unless this file is in its home folder."""
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(scratch),
        USER_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _write_app(folder: Path, out: Path) -> Path:
    """Make a Flower app of this package, as the repository's root is, for the study in `out`."""
    package = Path(unbitrium_flwr.__file__).parent
    unneeded = shutil.ignore_patterns("__pycache__", "study", "cli")
    shutil.copytree(package, folder / package.name, ignore=unneeded)
    components = {
        "serverapp": "unbitrium_flwr.app.server_app:app",
        "clientapp": "unbitrium_flwr.app.client_app:app",
    }
    app = {"publisher": "unbitrium", "components": components, "config": {"study": str(out)}}
    project = {
        "name": "unbitrium-study",
        "version": "1.0.0",
        "description": "A study of unbitrium-flwr",
        "license": "Apache-2.0",
        "dependencies": [],
    }
    (folder / "pyproject.toml").write_text(
        tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}}), encoding="utf-8"
    )
    return folder
