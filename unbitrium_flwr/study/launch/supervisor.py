"""Starts each command that it reads, and ends them all when its standard input closes.

The input closes however the study ends, `kill -9` included, so no process is left behind.
Usage: python -m unbitrium_flwr.study.launch.supervisor SCRATCH_FOLDER
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading

import psutil


def _started_here() -> list[psutil.Process]:
    """Return living descendants, and orphans that are still in this process's session."""
    me = psutil.Process()
    descendants, found = set(me.children(recursive=True)), []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            in_session = hasattr(os, "getsid") and os.getsid(process.pid) == me.pid
            ours = process != me and (in_session or process in descendants)
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def main(scratch: str) -> None:
    """Serve until the input closes or any command ends, then clean up."""
    over, starting = threading.Event(), threading.Lock()

    def watch(process: subprocess.Popen[bytes]) -> None:
        process.wait()
        over.set()

    def obey() -> None:
        try:
            for command in map(json.loads, sys.stdin):
                with starting:
                    environment = os.environ | command["env"]
                    process = subprocess.Popen(
                        command["argv"], env=environment, stdin=subprocess.DEVNULL
                    )
                threading.Thread(target=watch, args=[process], daemon=True).start()
        finally:
            over.set()

    threading.Thread(target=obey, daemon=True).start()
    over.wait()
    starting.acquire()
    while processes := _started_here():
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # A normal exit would wait for the thread that still reads the input.


if __name__ == "__main__":
    main(sys.argv[1])
