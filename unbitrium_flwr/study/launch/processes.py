"""The processes of a study, and what they print."""

import contextlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Self, cast

from unbitrium_flwr.app.logs import FAILURE_MARK

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_TEMP_PATH = 20  # Ray's sockets lie below it, and a socket's path holds 103 bytes.


def python_module(name: str, *arguments: object) -> list[str]:
    """Return the command that runs a module, whatever files lie in the working directory."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


def _hosts_without_proxy() -> str:
    """Add loopback to the user's list: Flower's client would send even that to a proxy."""
    theirs = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    return theirs if theirs == "*" else f"{theirs},127.0.0.1,localhost,::1".lstrip(",")


class Processes:
    """Runs commands under a supervisor, with a scratch folder, and logs their output."""

    def __init__(self, log_file: Path) -> None:
        self._log_file = log_file
        self._last_lines: deque[str] = deque(maxlen=15)
        self._failure: str | None = None
        self.run_id: str | None = None
        scripts = sysconfig.get_path("scripts")
        self.environment = os.environ | {
            # Flower starts its other programs by name.
            "PATH": os.pathsep.join([scripts, os.environ.get("PATH", os.defpath)]),
            "PYTHONUNBUFFERED": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **dict.fromkeys(("no_proxy", "NO_PROXY"), _hosts_without_proxy()),
        }

    def __enter__(self) -> Self:
        too_long = os.name == "posix" and len(tempfile.gettempdir()) > _LONGEST_TEMP_PATH
        self.scratch = Path(tempfile.mkdtemp(prefix="ubf-", dir="/tmp" if too_long else None))
        self._supervisor = subprocess.Popen(
            python_module("unbitrium_flwr.study.launch.supervisor", self.scratch),
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        self._orders = cast(IO[bytes], self._supervisor.stdin)
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._orders.close()
        self._supervisor.wait()
        self._reader.join(timeout=5)

    def start(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start a command. When it ends, so do all the others."""
        with contextlib.suppress(BrokenPipeError):  # `wait_until` reports why.
            self._orders.write(json.dumps({"argv": argv, "env": environment}).encode() + b"\n")

    def wait_until(self, done: Callable[[], bool], pause: float) -> None:
        """Wait, or raise the cause if the processes end first."""
        while True:
            ended = self._supervisor.poll() is not None
            if done():
                return
            if ended:
                self._reader.join(timeout=5)
                cause = self._failure or "Flower ended early:\n" + "".join(self._last_lines)
                raise RuntimeError(f"{cause.rstrip()}\nThe whole log is in {self._log_file}")
            time.sleep(pause)

    def _read_output(self) -> None:
        output = cast(IO[bytes], self._supervisor.stdout)
        with open(output.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
            for line in lines:
                self._take_note(_COLOURS.sub("", line))
        output.close()

    def _take_note(self, line: str) -> None:
        self._last_lines.append(line)
        if FAILURE_MARK in line:
            self._failure = json.JSONDecoder().raw_decode(line.partition(FAILURE_MARK)[2])[0]
        if started := re.search(r"Successfully started run (\d+)", line):
            self.run_id = started[1]
        # On a full disk, the error that matters is the one from storing a round.
        with contextlib.suppress(OSError), self._log_file.open("a", encoding="utf-8") as log:
            log.write(line)
