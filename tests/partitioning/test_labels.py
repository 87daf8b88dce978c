"""Labels of every kind, alphas by name, and saved partitions."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.partitioning.helpers import BALANCED, dirichlet, example, same
from unbitrium_flwr.partitioning import MoDMSampler

CODES = np.random.default_rng(0).integers(3, size=300)


def test_real_numbers_are_no_classes_but_grades_are():
    with pytest.raises(ValueError, match="real numbers, not classes"):
        dirichlet(1, 5).partition(np.random.default_rng(0).normal(size=600))
    stars = dirichlet(1, 2)
    stars.partition([0.5, 1.0, 1.5] * 9)
    assert stars.class_names == ("0.5", "1", "1.5")


@pytest.mark.parametrize(
    "classes",
    [
        np.array([2, 9, 10]),
        np.array([-128, -1, 127], np.int8),
        np.array([0, 5, 10**15]),
        np.array([2**64 - 9, 2**64 - 5, 2**64 - 1], np.uint64),
        np.array([0.0, 1.0, 7.0]),
        np.array(["Zebra", "ant", "bee"]),
    ],
)
@pytest.mark.parametrize("container", [np.asarray, np.ndarray.tolist, pd.Series])
def test_classes_are_the_labels_in_sorted_order(classes, container):
    modm = dirichlet([5, 1, 0.2], 6)
    assert same(modm.partition(CODES), modm.partition(container(classes[CODES])))
    assert modm.class_names == tuple(str(c).removesuffix(".0") for c in classes)


def test_class_names_fix_the_order_and_may_have_no_rows():
    names = ["pear", "fig", "apple", "plum"]
    modm = dirichlet([5, 0, 1, 1], 6)
    by_position = modm.partition(CODES, names)
    assert same(by_position, modm.partition(np.array(names)[CODES], names))
    assert set(CODES[np.concatenate(by_position)]) == {0, 2}
    assert modm.diagnostics.absent_classes == ("plum",)
    with pytest.raises(ValueError, match="no row of any class that component 0 allows"):
        dirichlet({"plum": 1}, 6).partition(CODES, names)
    with pytest.raises(ValueError, match="Label 2 is neither"):
        dirichlet(1, 6).partition(CODES, names[:2])


def test_alphas_by_name_equal_alphas_by_position():
    labels = np.array(["ant", "bee", "cat"])[CODES]
    named = MoDMSampler(3, [0.2, 0.3, 0.5], [{"cat": 3, "Ant": 1}, {"*": 2, "bee": 0}, 0.5], 10)
    plain = MoDMSampler(3, [0.2, 0.3, 0.5], [[1, 0, 3], [2, 0, 2], 0.5], 10)
    assert same(named.partition(labels), plain.partition(labels))
    assert same(
        dirichlet({70: 1, 0: 2}, 5).partition(CODES * 35), dirichlet([2, 0, 1], 5).partition(CODES)
    )
    with pytest.raises(ValueError, match="Did you mean 'cat'"):
        dirichlet({"catt": 1}, 5).partition(labels)


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, None, 1, 0],
        [0, 1, np.nan, 1, 0],
        ["a", "b", None, "b", "a"],
        ["a", "b", np.nan, "b", "a"],
        pd.Series([0, 1, None, 1, 0], dtype="Int64"),
        pd.Series(["a", "b", None, "b", "a"], dtype="string"),
    ],
)
def test_missing_labels_are_never_dropped_silently(labels):
    with pytest.raises(ValueError, match=r"1 of 5 rows have no label \(the first is row 2\)"):
        dirichlet(1, 2).partition(labels)
    modm = dirichlet(1, 2, drop_unlabelled=True, use_all_rows=True)
    assert sorted(np.concatenate(modm.partition(labels))) == [0, 1, 3, 4]
    assert modm.diagnostics.unlabelled_rows == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [([], "one label for each row"), (np.eye(3), "one label for each row"), ([1, "a"], "all text")],
)
def test_labels_that_are_not_classes(labels, message):
    with pytest.raises(ValueError, match=message):
        dirichlet(1, 1).partition(labels)


def test_a_saved_partition_loads_as_it_was(tmp_path):
    modm, path = example(sizes="lognormal", use_all_rows=True), tmp_path / "split"
    parts = modm.partition(BALANCED, list("abcdefghij"))
    modm.save(path)
    loaded = MoDMSampler.load(path)
    assert same(parts, loaded.partition(BALANCED))
    assert loaded.diagnostics.mean_share_shift == modm.diagnostics.mean_share_shift
    assert np.array_equal(loaded.assignments, modm.assignments)
    assert same(loaded.hold_out(3), modm.hold_out(3))
    assert list(tmp_path.iterdir()) == [path]
    for other in (BALANCED[::-1], BALANCED[:-1], np.array(list("ABCDEFGHIJ"))[BALANCED]):
        with pytest.raises(ValueError, match="made from other labels"):
            loaded.partition(other)


def write_by_hand(path, version):
    header = {
        "version": version,
        # SHA-256 of the class numbers 0, 1, 1 as little-endian 32-bit integers.
        "fingerprint": "45adb8cb9992e0cbf88fa58318655bf3eff7d9c673c95a075084019c7bd36483",
        "class_names": ["a", "b"],
        "num_rows": 3,
        "moved_rows": 0,
        "mixture": '{"version": 1, "weights": [1], "alphas": [[1, 1]]}',
        "options": {"num_clients": 2, "seed": 0},
    }
    np.savez(
        path,
        header=np.frombuffer(json.dumps(header).encode(), np.uint8),
        assignments=[0, 0],
        rows=[2, 0, 1],
        counts=[[1, 1], [0, 1]],
        drawn_shares=[[0.5, 0.5], [0, 1]],
        wished_sizes=[2.0, 1.0],
    )


def test_version_1_opens_and_a_later_version_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "split.npz"
    write_by_hand(path, 1)
    assert same(MoDMSampler.load(path).partition(["a", "b", "b"]), [[2, 0], [1]])
    write_by_hand(path, 2)
    with pytest.raises(ValueError, match="Upgrade"):
        MoDMSampler.load(path)


def test_damaged_and_pickled_files_are_refused(tmp_path):
    path = tmp_path / "split.npz"
    write_by_hand(path, 1)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="damaged"):
        MoDMSampler.load(path)
    np.savez(path, header=np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="not a saved partition"):
        MoDMSampler.load(path)
