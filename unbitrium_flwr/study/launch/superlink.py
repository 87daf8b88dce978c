"""Hand a study to the user's own SuperLink, with `flwr run`."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w

import unbitrium_flwr
from unbitrium_flwr.study.launch.federation import default_federation, read_federation_config
from unbitrium_flwr.study.launch.processes import Processes


@contextmanager
def submitted(
    processes: Processes, out: Path, superlink: str, federation_config: str | None
) -> Iterator[None]:
    """Submit the study in `out`. Ctrl-C inside the block stops it on the SuperLink too."""
    app = _write_app(processes.scratch / "study", out)
    federation = default_federation(os.cpu_count() or 1) | read_federation_config(federation_config)
    config = processes.scratch / "federation.toml"
    config.write_text(tomli_w.dumps(federation), encoding="utf-8")
    options = ["--stream", "--federation-config", str(config)]
    processes.start(["flwr", "run", str(app), superlink, *options], {})
    try:
        yield
    except KeyboardInterrupt:
        if processes.run_id:
            stop = ["flwr", "stop", processes.run_id, superlink]
            subprocess.run(stop, env=processes.environment, capture_output=True, timeout=60)
        raise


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
