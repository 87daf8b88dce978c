"""The cluster plot, and the `partition` and `fit` commands."""

import io
from pathlib import Path

import numpy as np
import pytest

from tests.partitioning.helpers import BALANCED, EXAMPLE, EXAMPLE_WEIGHTS, draw_counts, example
from unbitrium_flwr.cli import main
from unbitrium_flwr.partitioning import MoDMSampler
from unbitrium_flwr.partitioning.plot import plot_clusters
from unbitrium_flwr.training.data import load_dataset


def svg(figure):
    text = io.StringIO()
    figure.savefig(text, format="svg")
    return text.getvalue()


def test_the_plot_groups_clients_by_component():
    figure = plot_clusters([[0, 4], [3, 1], [1, 1]], [1, 0, 1], ["a", "b"])
    assert figure.axes[0].images[0].get_array().T.tolist() == [[0.75, 0.25], [0.5, 0.5], [0, 1]]
    assert [len(line.get_xdata()) for line in figure.axes[1].lines] == [1, 2]


def test_a_large_federation_is_a_small_svg_and_names_stay_text():
    modm = example(10_000, use_all_rows=True)
    modm.partition(BALANCED)
    names = [r"$\nonsense$", "<script>", *"cdefghij"]
    text = svg(plot_clusters(modm.counts, modm.assignments, names))
    assert len(text) < 200_000
    assert "<script>" not in text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("counts", "assignments"), [([[3]], None), ([[0, 0], [1, 2]], None), (np.eye(40), range(40))]
)
def test_odd_shapes_are_drawn(counts, assignments):
    assert "Label shares of each client" in svg(plot_clusters(counts, assignments))


def test_plot_arguments_must_agree():
    with pytest.raises(ValueError, match="1 assignments for 2 clients"):
        plot_clusters(np.eye(2), [0])
    with pytest.raises(ValueError, match="1 class names for 2 classes"):
        plot_clusters(np.eye(2), None, ["a"])


@pytest.fixture
def counts_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts, _ = draw_counts(EXAMPLE_WEIGHTS, EXAMPLE, 30, 200, 0)
    np.savetxt("counts.csv", counts, fmt="%d", delimiter=";")
    return Path("counts.csv")


def test_a_fitted_mixture_partitions_public_data(counts_file, capsys):
    assert main(["fit", str(counts_file)]) == 0
    assert "Clients: 200" in capsys.readouterr().out
    options = "--mixture counts.mixture.json --sizes fitted --clients 10 --save split.npz"
    assert main(["partition", *options.split()]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Components in use 3" in printed
    assert "Rows used 300 of" in printed
    assert Path("partition.png").read_bytes().startswith(b"\x89PNG")
    parts = MoDMSampler.load("split.npz").partition(load_dataset("digits").train_labels)
    assert [len(rows) for rows in parts] == [30] * 10


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit counts.csv --out counts.csv", "this command's input"),
        ("fit counts.csv --out link.json", "this command's input"),
        ("fit counts.csv --out nowhere/mixture.json", "no folder"),
        ("fit missing.csv", "missing.csv"),
        ("partition --mixture counts.csv --plot counts.csv", "this command's input"),
        ("partition --save counts.csv", "must end in .npz"),
        ("partition --mixture bimodel", "Did you mean 'bimodal'"),
        ("partition --sizes fitted", "needs a mixture that"),
        ("partition --sizes 5,6", "2 entries"),
        ("partition --clients 5000", "Lower num_clients"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(counts_file, capsys, command, message):
    Path("link.json").symlink_to(counts_file)
    before = counts_file.read_bytes()
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert counts_file.read_bytes() == before
    assert len(list(Path().iterdir())) == 2
