"""Estimate a mixture from real clients' label counts, and write it for a run to use."""

import argparse
from pathlib import Path

from unbitrium_flwr.cli.outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "counts",
        type=Path,
        help="CSV file with a row for each client and a column for each class, "
        "or with the columns client, label and count",
    )
    add("--components", type=int, metavar="M", help="default: chosen from the data")
    add("--out", type=Path, metavar="FILE", help="default: COUNTS.mixture.json, beside the counts")


def run(arguments: argparse.Namespace) -> None:
    """Fit the counts, print the result and write the mixture file."""
    from unbitrium_flwr.partitioning.fitting import fit_mixture
    from unbitrium_flwr.partitioning.fitting.count_file import read_counts

    counts, class_names = read_counts(arguments.counts)
    out = arguments.out or arguments.counts.with_suffix(".mixture.json")
    check_output(out, (".json",), arguments.counts)
    fit = fit_mixture(counts, arguments.components, class_names)
    out.write_text(fit.mixture.to_json(), encoding="utf-8")
    print(fit)
    print(f"Wrote {out}. Give that path to a run as its mixture, or to `partition --mixture`.")
