"""Run a study, or resume it, and write its report."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("config", metavar="CONFIG.toml", help="`unbitrium-flwr init` writes one")
    parser.add_argument("--out", required=True, metavar="DIR", help="the results folder")
    parser.add_argument("--data-dir", metavar="DIR", help="a folder that holds the data set")
    parser.add_argument("--show-rounds", action="store_true", help="print each round's drift")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="default: one for each CPU")
    where.add_argument("--ray-address", metavar="HOST:PORT", help="run on this Ray cluster")
    where.add_argument("--superlink", metavar="NAME", help="run through this Flower connection")
    parser.add_argument("--federation-config", metavar="TEXT", help="passed on to `flwr run`")


def run(arguments: argparse.Namespace) -> None:
    """Run the study."""
    from unbitrium_flwr.study import run_study

    run_study(**{name: value for name, value in vars(arguments).items() if name != "command"})
