"""What release 0.1.0 stored still opens. It wrote the files in released/; never write them anew."""

from pathlib import Path

import pytest

from unbitrium_flwr.partitioning import MoDMSampler, parse_mixture

RELEASED = Path(__file__).with_name("released")


def test_a_partition_keeps_its_rows_and_the_alphas_that_its_preset_had():
    modm = MoDMSampler.load(RELEASED / "partition.npz")
    rows = modm.partition(["cat"] * 6 + ["dog"] * 12 + ["eel"] * 2)
    assert [client.tolist() for client in rows] == [[18, 9, 19], [10], [4]]
    assert modm.assignments.tolist() == [1, 0, 0]
    assert modm.component_alphas.tolist() == [[10, 5, 0.1], [0.1, 5, 10]]
    assert modm.diagnostics.unused_rows == 15


def test_a_fitted_mixture_keeps_its_classes_and_sizes():
    mixture = parse_mixture(str(RELEASED / "mixture.json"), 3, ["eel", "dog", "cat"])
    assert mixture.alphas[0] == pytest.approx([1.1644864, 1.5472545, 2.0676556])
    assert (*mixture.sizes.sigma, *mixture.sizes.median) == (0.574, 44.7)
