"""The saved partition: a NumPy .npz archive without pickles."""

import json
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unbitrium_flwr.partitioning.allocation.max_flow import Ints
from unbitrium_flwr.partitioning.allocation.partition import Partition
from unbitrium_flwr.partitioning.labels import Labels

PARTITION_VERSION = 1
_ARRAYS = ("rows", "counts", "drawn_shares", "wished_sizes")


@dataclass(frozen=True)
class SavedPartition:
    """A partition read from a file, which waits for the labels that it was made from."""

    header: dict[str, Any]
    arrays: dict[str, Any]

    def attach(self, labels: Labels) -> Partition:
        """Return the partition, if these are its labels."""
        names = tuple(self.header["class_names"])
        numbers = tuple(map(str, range(len(names))))
        if set(labels.names) <= set(names):
            labels = labels.in_order_of(names)
        # Plain class numbers stand for any names.
        same_classes = labels.names in (names, numbers) or (
            names == numbers and len(labels.names) == len(names)
        )
        if not same_classes or labels.fingerprint() != self.header["fingerprint"]:
            raise ValueError(
                f"The saved partition was made from other labels ({self.header['num_rows']:,} "
                f"rows; these have {len(labels.codes):,}). Use the same data set and class "
                "names, filtered and shuffled in the same way."
            )
        arrays = {name: self.arrays[name] for name in _ARRAYS}
        return Partition(labels, moved_rows=self.header["moved_rows"], **arrays)


def write_partition(
    path: Path, partition: Partition, components: Ints, settings: dict[str, Any]
) -> None:
    """Write the file whole, or leave what was there."""
    header = {
        "version": PARTITION_VERSION,
        "fingerprint": partition.labels.fingerprint(),
        "class_names": partition.labels.names,
        "num_rows": len(partition.labels.codes),
        "moved_rows": partition.moved_rows,
        **settings,
    }
    arrays = {name: getattr(partition, name) for name in _ARRAYS}
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            text = np.frombuffer(json.dumps(header).encode(), np.uint8)
            np.savez(file, header=text, assignments=components, **arrays)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_partition(path: Path) -> SavedPartition:
    """Read a file that `write_partition` wrote."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["version"] == PARTITION_VERSION:
                return SavedPartition(header, {n: archive[n] for n in ("assignments", *_ARRAYS)})
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a saved partition, or is damaged: {error}") from error
    raise ValueError(
        f"{path} has version {header['version']!r}, and this release reads version "
        f"{PARTITION_VERSION}. Upgrade unbitrium-flwr."
    )
