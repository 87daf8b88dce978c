"""MoDM as a Flower Datasets partitioner. The only file that knows flwr-datasets."""

from typing import Self

import numpy as np

from unbitrium_flwr._extras import needs_simulation_extra
from unbitrium_flwr.partitioning.allocation.partition import Partition
from unbitrium_flwr.partitioning.checks import suggestion
from unbitrium_flwr.partitioning.labels import Labels, encode_labels
from unbitrium_flwr.partitioning.sampler import MoDMSampler

with needs_simulation_extra("MoDM"):
    import pyarrow as pa
    from datasets import ClassLabel, Dataset, DatasetDict, Value
    from flwr_datasets.partitioner import Partitioner


class MoDM(MoDMSampler, Partitioner):
    """A mixture-of-Dirichlet-multinomials partitioner for `FederatedDataset`.

    It takes the arguments of `MoDMSampler`, has all its methods, and gives the same partitions.

    Examples
    --------
    >>> modm = MoDM(2, [0.5, 0.5], [{"cat": 1}, {"dog": 1}], num_clients=2, assignment="ordered")
    >>> modm.dataset = Dataset.from_dict({"label": ["dog", "cat", "cat", "dog"]})
    >>> modm.load_partition(0).to_dict()
    {'label': ['cat', 'cat']}
    """

    _of_dataset: Partition | None = None

    @property
    def num_partitions(self) -> int:
        """The number of clients."""
        return self.num_clients

    def load_partition(self, partition_id: int) -> Dataset:
        """Return one client's rows of the data set."""
        return self.dataset.select(self._dataset_partition().rows_of(partition_id))

    def load_train_test(self, partition_id: int, test_size: float = 0.2) -> DatasetDict:
        """Return one client's rows as "train" and "test", with the same label shares."""
        train, test = self._dataset_partition().hold_out(partition_id, test_size, self.seed)
        return DatasetDict(train=self.dataset.select(train), test=self.dataset.select(test))

    def matched(self) -> Self:
        """Return a partitioner for a test split, which gives clients their training shares."""
        twin = super().matched()
        Partitioner.__init__(twin)
        twin._of_dataset = None
        return twin

    def _result(self) -> Partition:
        # Once there is a data set, partition(labels) must not change what clients load.
        return self._dataset_partition() if self.is_dataset_assigned() else super()._result()

    def _dataset_partition(self) -> Partition:
        if self._of_dataset is None:
            self._of_dataset = self._share_out(_read_labels(self.dataset, self.partition_by))
        return self._of_dataset


def _read_labels(dataset: Dataset, column: str) -> Labels:
    """Read one column straight from Arrow, so that no other is decoded."""
    if column not in dataset.column_names:
        raise ValueError(
            f"The data set has no column {column!r}; set partition_by. "
            f"{suggestion(column, dataset.column_names)}"
        )
    feature = dataset.features[column]
    if not isinstance(feature, ClassLabel | Value):
        raise ValueError(f"Column {column!r} holds {feature}, not one label for each row.")
    if not len(dataset):
        raise ValueError("The data set has no rows.")
    values = dataset.data.column(column).combine_chunks()
    # Shuffling, filtering and selecting leave a row mapping. Every public way through it
    # slices the table once for each row, which takes seconds on a large data set.
    if dataset._indices is not None:
        values = values.take(dataset._indices.column(0).combine_chunks())
    if isinstance(feature, ClassLabel):
        return encode_labels(values.fill_null(-1).to_numpy(), feature.names)
    if pa.types.is_integer(values.type) and not values.null_count:
        return encode_labels(values.to_numpy())
    coded = values.dictionary_encode(null_encoding="encode")
    distinct = encode_labels(np.array(coded.dictionary.to_pylist(), dtype=object))
    return Labels(distinct.codes[coded.indices.to_numpy()], distinct.names)
