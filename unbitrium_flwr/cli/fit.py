"""Estimate a mixture from real clients' label counts, and write it for a run to use."""

import argparse
from dataclasses import fields
from pathlib import Path

from unbitrium_flwr.cli.arguments import check_output, column_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "counts",
        type=Path,
        help="CSV or Parquet file with a row for each client and a column for each class, "
        "or with the columns client, label and, optionally, count",
    )
    add("--components", type=int, metavar="M", help="default: chosen from the data")
    add("--out", type=Path, metavar="FILE", help="default: COUNTS.mixture.json, beside the counts")

    add = parser.add_argument_group("for a table of another layout").add_argument
    add("--client-column", metavar="NAME", help="the column that names the clients, or none")
    add("--label-column", metavar="NAME", help="the column that names the classes")
    add("--count-column", metavar="NAME", help="how many samples a row stands for, or none")
    add(
        "--ignore-columns",
        type=column_names,
        action="extend",
        default=[],
        metavar="A,B",
        help="columns to leave out",
    )
    add("--classes-in", choices=("rows", "columns"), help="whether a class is a row or a column")
    add("--header", action=argparse.BooleanOptionalAction, help="whether line 1 holds titles")
    add("--not-percentages", action="store_true", help="every client really has 100 rows")


def run(arguments: argparse.Namespace) -> None:
    """Fit the counts, print the result and write the mixture file."""
    from unbitrium_flwr.partitioning.fitting import fit_mixture
    from unbitrium_flwr.partitioning.fitting.counts import Layout, read_counts

    layout = Layout(**{field.name: getattr(arguments, field.name) for field in fields(Layout)})
    counts = read_counts(arguments.counts, layout)
    out = arguments.out or arguments.counts.with_suffix(".mixture.json")
    check_output(out, (".json",), arguments.counts)
    print(*counts.notes, sep="\n")
    fit = fit_mixture(counts.table, arguments.components, counts.class_names)
    out.write_text(fit.mixture.to_json(), encoding="utf-8")
    print(fit)
    print(f"Wrote {out}. Give that path to a run as its mixture, or to `partition --mixture`.")
