"""Write a commented study config to start from."""

import argparse
import shlex
from importlib.resources import files
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("path", nargs="?", default="study.toml", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    """Write the file, unless one is there."""
    path = Path(arguments.path)
    if path.exists():
        raise FileExistsError(f"{path} exists already; give another name")
    path.write_bytes(files("unbitrium_flwr.cli").joinpath("starter.toml").read_bytes())
    print(f"Wrote {path}. Next: unbitrium-flwr study {shlex.quote(str(path))} --out results/first")
