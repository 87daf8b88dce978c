"""MoDM inside Flower Datasets."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from datasets import ClassLabel, Dataset, Features, Image, Value, concatenate_datasets
from flwr_datasets import FederatedDataset
from flwr_datasets.metrics import compute_counts
from flwr_datasets.partitioner import InnerDirichletPartitioner, Partitioner
from flwr_datasets.visualization import plot_label_distributions
from scipy import stats

from tests.partitioning.helpers import dirichlet, example, histograms, same
from unbitrium_flwr.partitioning import MoDM

NAMES = list("jihgfedcba")
LABELS = np.random.default_rng(0).permutation(np.arange(2000) % 10)


def make(labels=LABELS, feature=None):
    features = Features(row=Value("int64"), label=feature or ClassLabel(names=NAMES))
    return Dataset.from_dict({"row": range(len(labels)), "label": labels}, features)


def loaded(modm, dataset):
    modm.dataset = dataset
    return [list(modm.load_partition(k)["row"]) for k in range(modm.num_partitions)]


VIEWS = {
    "plain": lambda data: data,
    "shuffled": lambda data: data.shuffle(seed=1),
    "filtered": lambda data: data.filter(lambda row: row["row"] % 3),
    "range": lambda data: data.select(range(500, 1500)),
    "stacked": lambda data: concatenate_datasets([data, data]).shuffle(seed=2).select(range(900)),
    "transformed": lambda data: data.with_transform(lambda batch: batch),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_it_gives_the_samplers_partition_on_any_view(view):
    dataset = view(make())
    rows = np.array(dataset[:]["row"])
    expected = [rows[part] for part in example(5).partition(LABELS[rows])]
    modm = example(5, cls=MoDM)
    assert isinstance(modm, Partitioner)
    assert same(loaded(modm, dataset), expected)
    assert modm.class_names == tuple(NAMES)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (LABELS * 7 + 3, "int32"),
        (np.array(sorted(NAMES))[LABELS], "string"),
        (LABELS / 1, "float64"),
    ],
)
def test_plain_columns_are_in_sorted_order(values, kind):
    dataset = make(values.tolist(), Value(kind))
    assert same(loaded(example(5, cls=MoDM), dataset), example(5).partition(LABELS))


def test_a_class_filtered_out_keeps_its_place():
    modm = MoDM(1, [1], [[1, 1, 1] + [0] * 7], 4)
    parts = loaded(modm, make().filter(lambda row: row["label"] != 1))
    assert set(LABELS[np.concatenate(parts)]) == {0, 2}
    assert modm.diagnostics.absent_classes == ("i",)


@pytest.mark.parametrize(
    "dataset",
    [
        make([0, 1, -1, 0]),
        make([0, 1, None, 0]),
        make([0, 1, None, 0], Value("int64")),
        make([0, 1, np.nan, 0], Value("float32")),
        make(["a", "b", None, "a"], Value("string")),
    ],
)
def test_missing_labels(dataset):
    with pytest.raises(ValueError, match="1 of 4 rows have no label"):
        loaded(dirichlet(1, 1, cls=MoDM), dataset)
    modm = dirichlet(1, 1, cls=MoDM, drop_unlabelled=True, use_all_rows=True)
    assert sorted(*loaded(modm, dataset)) == [0, 1, 3]


def test_no_image_is_decoded():
    broken = [{"bytes": b"not an image", "path": None}] * 20
    features = Features(image=Image(), label=ClassLabel(num_classes=2))
    modm = dirichlet(1, 2, cls=MoDM, use_all_rows=True)
    modm.dataset = Dataset.from_dict({"image": broken, "label": [0, 1] * 10}, features).shuffle(0)
    assert len(modm.load_partition(1)) == 10
    with pytest.raises(OSError, match="cannot identify image"):
        modm.load_partition(1)[0]


def test_flowers_own_counts_and_plot():
    modm = example(5, cls=MoDM)
    modm.dataset = make()
    assert np.array_equal(compute_counts(modm, "label"), modm.counts)
    figure, _, table = plot_label_distributions(modm, "label", verbose_labels=True)
    plt.close(figure)
    assert list(table.columns) == NAMES
    assert np.array_equal(table, modm.counts)


@pytest.mark.filterwarnings("ignore:The sum of the partition_sizes")
def test_one_component_matches_flowers_inner_dirichlet():
    # Both draw shares for each client. Flower's samples rows from them, as `multinomial` does.
    labels = np.arange(40_000) % 10
    dataset = make(labels)
    theirs = InnerDirichletPartitioner([20] * 300, "label", 0.3)
    theirs.dataset = dataset
    theirs.load_partition(0)
    reference = histograms(theirs._partition_id_to_indices.values(), labels).max(axis=1)

    def p_value(alpha):
        parts = dirichlet(alpha, 1000, sizes=20, multinomial=True).partition(labels)
        return stats.mannwhitneyu(histograms(parts, labels).max(axis=1), reference).pvalue

    assert p_value(0.3) > 0.001 > p_value(0.5)


def test_federated_dataset_with_a_matched_test_split(tmp_path, monkeypatch):
    monkeypatch.setattr("flwr_datasets.federated_dataset.event", lambda *_: None)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    make().to_parquet(tmp_path / "data" / "train.parquet")
    make(np.arange(1000) % 10).to_parquet(tmp_path / "data" / "test.parquet")
    modm = example(4, cls=MoDM, use_all_rows=True)
    federation = FederatedDataset(
        dataset=str(tmp_path / "data"),
        partitioners={"train": modm, "test": modm.matched()},
        cache_dir=str(tmp_path / "cache"),
    )
    for client in range(4):
        train, test = (
            np.bincount(federation.load_partition(client, split)[:]["label"], minlength=10)
            for split in ("train", "test")
        )
        assert train.sum() == 500
        assert np.abs(test - train / 2).max() < 2


def test_train_test_save_and_pickle(tmp_path):
    modm = example(5, cls=MoDM)
    parts = loaded(modm, make())
    split = modm.load_train_test(2, test_size=0.3)
    assert same([split["train"][:]["row"], split["test"][:]["row"]], modm.hold_out(2, 0.3))
    modm.save(tmp_path / "split.npz")
    assert loaded(MoDM.load(tmp_path / "split.npz"), make()) == parts
    with pytest.raises(ValueError, match="other labels"):
        loaded(MoDM.load(tmp_path / "split.npz"), make().shuffle(0))
    # Ray sends a partitioner to its workers this way.
    assert list(pickle.loads(pickle.dumps(modm)).load_partition(1)["row"]) == parts[1]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        loaded(example(cls=MoDM, partition_by="labels"), make())
    with pytest.raises(ValueError, match="not one label for each row"):
        loaded(example(cls=MoDM), Dataset.from_dict({"label": [[0, 1], [1]]}))
    modm = example(5, cls=MoDM)
    modm.dataset = make()
    for client in (-1, 5):
        with pytest.raises(ValueError, match="numbered 0 to 4"):
            modm.load_partition(client)
