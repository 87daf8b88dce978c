"""The process that runs a study on Flower's simulation engine.

A SuperLink would only start this same engine, and would take code from any user of the machine.
Usage: python -m unbitrium_flwr.study.launch.simulation RESULTS_FOLDER ENGINE_AS_JSON
"""

import json
import os
import site
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from flwr.app import Context
from flwr.serverapp import Grid

from unbitrium_flwr.app import client_app, server_app
from unbitrium_flwr.app.logs import FAILURE_MARK
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study.launch.engine import Engine
from unbitrium_flwr.study.launch.federation import (
    default_federation,
    read_federation_config,
    section,
)
from unbitrium_flwr.study.launch.flower_runtime import run_simulation


def main(out: Path, engine: Engine) -> None:
    """Start or join Ray, and run what `out` does not hold yet."""
    chosen = read_federation_config(engine.federation_config)
    options = {"logging_level": "WARNING"} | section(chosen, "init-args-")
    if engine.ray_address is None:
        _start_private_ray({"num_cpus": engine.workers} | options)
    else:
        _join_cluster(engine.ray_address, options)
    resources = ray.cluster_resources()
    use_gpus = engine.ray_address is None and Manifest.read(out).host.get("device") != "cpu"
    gpus = resources.get("GPU", 0) if use_gpus else 0
    federation = default_federation(resources.get("CPU", 0), gpus, engine.workers) | chosen

    def serve(grid: Grid, context: Context) -> None:
        context.run_config = {"study": str(out)}
        server_app.app(grid, context)

    run_simulation(
        serve,
        client_app.app,
        federation["num-supernodes"],
        client_resources=section(federation, "client-resources-"),
        verbose=federation.get("verbose", False),
    )


def _start_private_ray(options: Mapping[str, Any]) -> None:
    # Ray asks cloud metadata addresses who it is unless this file is in its home folder.
    scratch, home = Path(os.environ["RAY_TMPDIR"]), str(Path.home())
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(scratch),
        client_app.USER_HOME_VARIABLE: home,
    }
    ray.init(address="local", include_dashboard=False, **options)
    os.environ["HOME"] = home


def _join_cluster(address: str, options: Mapping[str, Any]) -> None:
    # As under `flwr run`, workers look for modules where this process does.
    environment = {"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)}}
    try:
        ray.init(address=address, runtime_env=environment, **options)
    except Exception as error:
        cause = f"cannot join the Ray cluster at {address}: {error}"
        print(FAILURE_MARK + json.dumps(cause))
        raise


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Engine(**json.loads(sys.argv[2])))
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # The supervisor ends Ray sooner than Ray would.
