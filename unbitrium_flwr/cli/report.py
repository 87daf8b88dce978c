"""Write the report of a results folder, finished or not, or compare several."""

import argparse

from unbitrium_flwr._extras import needs_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="of a study, a `flwr run` or a deployment"
    )
    parser.add_argument(
        "--out", metavar="DIR", help="default: the folder itself, or `comparison` for several"
    )
    parser.add_argument(
        "--last-rounds", type=int, metavar="N", help="show test scores as means over N last rounds"
    )


def run(arguments: argparse.Namespace) -> None:
    """Write the report and print its summary."""
    with needs_extra("`unbitrium-flwr report`", "report"):
        from unbitrium_flwr.report.page import write_report

    write_report(*arguments.folders, into=arguments.out, last_rounds=arguments.last_rounds)
