"""Rebuild the report of a results folder."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("folder", metavar="DIR", help="the results of a study or of `flwr run`")


def run(arguments: argparse.Namespace) -> None:
    """Write the report and print its summary."""
    from unbitrium_flwr.study import write_report

    write_report(arguments.folder)
