"""A private Ray, started beside the SuperLink so that neither waits for the other.

Usage: python -m unbitrium_flwr.study.launch.ray_head RESOURCES_FILE WORKERS
"""

import json
import sys
import threading
from pathlib import Path

import ray


def main(resources_file: Path, workers: int) -> None:
    """Start Ray, write down what it has, and stay."""
    ray.init(address="local", num_cpus=workers or None, include_dashboard=False)
    partial = resources_file.with_suffix(".partial")
    partial.write_text(json.dumps(ray.cluster_resources()))
    partial.rename(resources_file)
    threading.Event().wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
