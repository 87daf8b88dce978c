"""Join results folders, such as those of one study on several machines, into a new one."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("folders", nargs="+", metavar="DIR", help="they are only read")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")


def run(arguments: argparse.Namespace) -> None:
    """Merge the folders, and write the report."""
    from unbitrium_flwr.report.page import write_report
    from unbitrium_flwr.study.merge import merge_folders

    out = Path(arguments.out).expanduser()
    for note in merge_folders([Path(folder).expanduser() for folder in arguments.folders], out):
        print(note)
    write_report(out)
