"""The `unbitrium-flwr` command."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence

import unbitrium_flwr
from unbitrium_flwr._extras import MissingExtraError, needs_simulation_extra
from unbitrium_flwr.cli import fit, init, merge, partition, report, study

COMMANDS = {
    "init": init,
    "study": study,
    "report": report,
    "merge": merge,
    "partition": partition,
    "fit": fit,
}
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="unbitrium-flwr", description="Client drift studies and partitions for Flower."
    )
    parser.suggest_on_error = True
    version = f"%(prog)s {unbitrium_flwr.__version__}"
    parser.add_argument("--version", action="version", version=version)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        )
    arguments = parser.parse_args(argv)
    if argv is None:  # The process is ours. Collecting among torch's objects costs it seconds.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    try:
        with needs_simulation_extra(f"`unbitrium-flwr {arguments.command}`"):
            COMMANDS[arguments.command].run(arguments)
    except (MissingExtraError, OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
