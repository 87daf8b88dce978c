"""A private Flower on loopback: its own home, free ports, and no process left behind."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
# Flower's `uv sync` of each run works offline from here, once it has run online.
UV_CACHE = os.environ.get("UV_CACHE_DIR", str(Path.home() / ".cache" / "uv"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Flower:
    def __init__(self, folder):
        self.folder, self.port, self.processes = folder, free_port(), {}
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "UV_CACHE_DIR": UV_CACHE,
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(self.port),
            "FLWR_LOCAL_CONTROL_API_PORT": str(free_port()),
            "FLWR_HOME": str(folder),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONUNBUFFERED": "1",
            "PRIVATE_FLOWER": str(folder),
            "SPT_NOENV": "1",  # or Ray's process titles overwrite that mark
        }

    def start(self, name, *command, **env):
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                command,
                env=self.env | env,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                # A shell's background job ignores Ctrl-C, and would hand that down.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_until(self, done, seconds=120):
        deadline = time.monotonic() + seconds
        while not done():
            assert time.monotonic() < deadline, "\n".join(map(self.log, self.processes))
            time.sleep(0.05)

    def start_superlink(self, *options):
        (self.folder / "config.toml").write_text(
            '[superlink]\ndefault = "test"\n\n'
            f'[superlink.test]\naddress = "127.0.0.1:{self.port}"\ninsecure = true\n'
        )
        self.start("link", "flower-superlink", "--insecure", "--port", str(self.port), *options)

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        self.wait_until(listening)

    def start_supernode(self, name, node_config):
        self.start(
            name,
            *("flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{self.port}"),
            *("--port", str(free_port()), "--node-config", node_config),
            FLWR_HOME=str(self.folder / name),
        )

    def submit(self, app, *options):
        self.start("run", "flwr", "run", str(ROOT / app), "--stream", *options)

    def ended(self, name="run"):
        return self.processes[name].poll() is not None

    def output(self, name="run"):
        self.wait_until(lambda: self.ended(name), seconds=240)
        return self.log(name)

    def living(self):
        """Return every process that came from here, detached ones too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("PRIVATE_FLOWER") == str(self.folder):
                    found.append(process)
        return found

    def close(self):
        for name in self.processes:
            self.kill(name)
        while living := self.living():
            for process in living:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def kill(self, name):
        """Kill a process and all that it started, as a power cut would."""
        process = self.processes[name]
        if process.poll() is None:
            for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
