"""Split a data set among clients, print the diagnostics and plot the clusters."""

import argparse
from pathlib import Path

from unbitrium_flwr.cli.arguments import check_output, column_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "--dataset",
        default="digits",
        help="digits (default), mnist, fashion-mnist, cifar10, hf:NAME_OR_FOLDER, or a table",
    )
    add("--data-dir", metavar="DIR", help="folder that holds the data set, or gets its download")
    add("--label-column", default="", metavar="NAME", help="of a table (default: label)")
    add("--ignore-columns", type=column_names, default=[], metavar="A,B", help="of a table")
    add(
        "--mixture",
        default="bimodal",
        help="bimodal (default), geographic, device-type, temporal, cross-domain, "
        "dirichlet:ALPHA, inline JSON, or a file that `fit` wrote",
    )
    add("--clients", type=int, default=20, metavar="N", help="number of clients (default: 20)")
    add("--seed", type=int, default=42, metavar="N", help="default: 42")
    add(
        "--sizes",
        default="equal",
        help="equal (default), lognormal, fitted, one number, or one per client: 50,20,30",
    )
    add("--min-size", type=int, default=1, metavar="N", help="fewest rows of a client")
    add(
        "--use-all-rows",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="place every row, as a run does unless sizes are given; or keep the drawn shares",
    )
    add("--replace", action="store_true", help="sample rows with replacement")
    add(
        "--plot",
        type=Path,
        default=Path("partition.png"),
        metavar="FILE",
        help="the plot, as .png, .svg or .pdf (default: partition.png)",
    )
    add("--save", type=Path, metavar="FILE", help="also save the partition, for MoDM.load")


def run(arguments: argparse.Namespace) -> None:
    """Partition the training split and report on it."""
    from unbitrium_flwr.partitioning import MoDMSampler, parse_mixture
    from unbitrium_flwr.partitioning.plot import plot_clusters
    from unbitrium_flwr.training.data import load_dataset

    check_output(arguments.plot, (".png", ".svg", ".pdf"), arguments.mixture)
    if arguments.save:
        check_output(arguments.save, (".npz",), arguments.mixture)
    data = load_dataset(
        arguments.dataset,
        arguments.data_dir,
        targets="auto",
        label_column=arguments.label_column,
        ignore_columns=arguments.ignore_columns,
    )
    labels, names = data.strata.train, data.strata.names
    modm = MoDMSampler.from_mixture(
        parse_mixture(arguments.mixture, len(names), names),
        arguments.clients,
        arguments.seed,
        sizes=_read_sizes(arguments.sizes),
        min_size=arguments.min_size,
        use_all_rows=arguments.use_all_rows,
        replace=arguments.replace,
    )
    modm.partition(labels, names)
    print(modm.diagnostics)
    plot_clusters(modm.counts, modm.assignments, modm.class_names).savefig(arguments.plot, dpi=150)
    print(f"Wrote {arguments.plot}")
    if arguments.save:
        modm.save(arguments.save)
        print(f"Wrote {arguments.save}")


def _read_sizes(text: str) -> str | int | list[int]:
    try:
        sizes = [int(size) for size in text.split(",")]
    except ValueError:
        return text
    return sizes if len(sizes) > 1 else sizes[0]
